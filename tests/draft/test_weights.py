"""A drafter whose own layers are compressed as they load."""

import pytest
from vllm.model_executor.layers.linear import LinearBase

from tests.draft import jobs
from tests.draft.test_head import original
from tests.support.decoding import assert_decodes_like, decode


def bytes_for_each_weight(worker):
    """For the model and the drafter, outside their embeddings and heads."""
    runner = worker.model_runner
    drafter = (getattr(runner, "speculator", None) or runner.drafter).model
    found = []
    for model in (runner.get_model(), drafter):
        layers = dict(model.named_modules())
        sizes = {}
        for kind in ("qkv_proj", "routed_experts"):
            for layer in (layer for name, layer in layers.items() if name.endswith(kind)):
                held = sum(t.nbytes for t in (*layer.parameters(), *layer.buffers()))
                if isinstance(layer, LinearBase) and not held:  # oneDNN holds a dense weight.
                    sizes[kind] = layer.params_dtype.itemsize
                elif isinstance(layer, LinearBase):
                    sizes[kind] = held / (layer.input_size * layer.output_size)
                else:
                    moe = layer.moe_config
                    each = 3 * moe.hidden_dim * moe.intermediate_size_per_partition
                    sizes[kind] = held / (moe.num_logical_experts * each)
        found.append(sizes)
    return found


def measure(llm):
    decoded = decode(llm, jobs.PROMPTS, 10)
    return decoded, jobs.acceptance(llm), llm.collective_rpc(bytes_for_each_weight)[0]


@pytest.mark.parametrize(
    ("on", "name", "setting"),
    [
        ("cpu", "qwen3_next", "draft_weights"),
        ("A2", "qwen3_next", "draft_weights"),
        ("cpu", "eagle", "draft_weights"),
        ("cpu", "llama", "weights"),
    ],
)
def test_the_drafter_is_held_in_int8(pair, on, name, setting):
    settings = {setting: "int8", "draft_head": "int4"}
    decoded, acceptance, (model, drafter) = jobs.run(measure, pair(name), settings=settings, on=on)
    assert drafter.keys() == model.keys()
    assert max(drafter.values()) < 1.6
    assert (min(model.values()) >= 2) == (setting == "draft_weights")
    assert_decodes_like(decoded, original(pair(name)[0]), 0.2)
    assert acceptance > 0.4
