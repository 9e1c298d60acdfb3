"""Both models with MTP, through the engine, against Transformers and a plain-torch drafter."""

import pytest
import torch

from tests.mtp import checks
from tests.mtp.reference import Reference
from vllm_ext_ascend.quantizer.convert import quantize

both_models = pytest.mark.parametrize("name", ["qwen3_next", "longcat"])


@both_models
def test_without_mtp(checkpoint, plain, name):
    checks.assert_right_text(plain(name), Reference(checkpoint(name)))


def generate_and_list_tensors(llm):
    return checks.generate(llm), llm.collective_rpc(checks.drafter_tensors)


@pytest.mark.parametrize(
    ("name", "drafts", "options"),
    [
        ("qwen3_next", 1, {}),
        ("qwen3_next", 2, {"max_num_batched_tokens": 16, "enable_chunked_prefill": True}),
        ("qwen3_next", 3, {}),
        ("qwen3_next", 2, {"tensor_parallel_size": 2}),
        ("longcat", 1, {}),
        ("longcat", 2, {}),
        ("longcat", 3, {}),
        ("longcat", 2, {"tensor_parallel_size": 2}),
    ],
    ids=str,
)
def test_text_and_draft_logits(checkpoint, plain, name, drafts, options):
    folder = checkpoint(name)
    outcome, ranks = checks.run(generate_and_list_tensors, folder, drafts=drafts, **options)
    reference = Reference(folder)
    checks.assert_right_text(outcome, reference)
    checks.assert_same_text(outcome, plain(name))
    checks.assert_right_draft(outcome.draft, reference)
    assert 0.05 < outcome.acceptance < 0.9  # Both outcomes of a draft took place.
    for tensors in ranks:
        assert not [key for key in tensors if "embed_tokens" in key or "head" in key]
        assert not [
            key for key in tensors if key.endswith(("w_kc", "w_vc", "own_embedding.weight"))
        ]


def run_three_steps(worker):
    from vllm.forward_context import set_forward_context

    drafter = checks.drafter_of(worker).model
    ran = []
    for index, layer in enumerate(drafter.model.layers):
        layer.register_forward_hook(lambda *_, index=index: ran.append(index))
    tokens, hidden = torch.tensor([5]), torch.ones(1, 128, dtype=torch.bfloat16)
    for step in range(3):
        with set_forward_context(None, worker.vllm_config, num_tokens=1), torch.inference_mode():
            drafter(tokens, tokens, hidden, spec_step_idx=step)
    return ran


def layers_by_step(llm):
    return llm.collective_rpc(run_three_steps)[0]


def test_step_index_picks_the_layer(checkpoint):
    # As many layers of each kind, so that vLLM keeps the drafter's two in one cache group.
    kinds = ["linear_attention"] * 3 + ["full_attention"]
    folder = checkpoint(
        "qwen3_next", num_nextn_predict_layers=2, num_hidden_layers=4, layer_types=kinds
    )
    assert checks.run(layers_by_step, folder, drafts=2) == [0, 1, 0]


@both_models
def test_compiled(checkpoint, tmp_path, name):
    """Traced by Dynamo, which our classes could break, but not passed on to Inductor."""
    env = {"VLLM_CACHE_ROOT": str(tmp_path), "VLLM_CPU_CI_ENV": "1"}
    draft = checks.run(checks.first_draft, checkpoint(name), drafts=2, enforce_eager=False, env=env)
    checks.assert_right_draft(draft, Reference(checkpoint(name)))


@both_models
def test_bf16_drafter_in_an_fp8_int4_checkpoint(checkpoint, tmp_path, name):
    folder = tmp_path / "quantized"
    quantize(str(checkpoint(name)), folder)
    outcome, (tensors,) = checks.run(generate_and_list_tensors, folder, drafts=2)
    checks.assert_right_text(outcome, Reference(folder))
    checks.assert_right_draft(outcome.draft, Reference(folder))
    assert "torch.uint8" not in {dtype for dtype, _ in tensors.values()}


def load_as_the_v2_runner_does(worker):
    from vllm.config import set_current_vllm_config
    from vllm.v1.worker.gpu.spec_decode.eagle.utils import load_eagle_model

    runner = worker.model_runner
    runner.compilation_config.static_forward_context.clear()  # Frees the drafter's layer names.
    with set_current_vllm_config(worker.vllm_config):
        runner.drafter.model = drafter = load_eagle_model(runner.model, worker.vllm_config)
    return drafter.lm_head is runner.model.lm_head, checks.drafter_tensors(worker)


def load_again(llm):
    return llm.collective_rpc(load_as_the_v2_runner_does)[0]


@pytest.mark.v0_30
@both_models
def test_sharing_in_the_v2_runner(checkpoint, name):
    """That runner needs a GPU, but its loader does not."""
    shared, tensors = checks.run(load_again, checkpoint(name), drafts=1)
    assert shared
    assert tensors
    assert not [key for key, (_, shape) in tensors.items() if {300, 320} & set(shape[:1])]
