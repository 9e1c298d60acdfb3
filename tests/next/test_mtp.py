"""The MTP classes, loaded as 0.35's model runner loads them."""

import functools

import pytest
import torch

from tests.engine.test_repairs import rotate_slices
from tests.mtp import checks
from tests.mtp.reference import Reference
from tests.next import ascend
from tests.next.attention import use_plain_attention
from tests.support.engine import in_process
from tests.support.heads import assert_restricted
from vllm_ext_ascend.draft.vocab import write_draft_vocab
from vllm_ext_ascend.files.hub import load_tokenizer

TOKENS = [*checks.PROMPTS[2], 11]
MTP = {"speculative_config": {"method": "mtp", "num_speculative_tokens": 1}}
# The gated delta net needs a runner's metadata.
VARIANTS = {
    "qwen3_next": {"layer_types": ["full_attention"] * 2},
    "longcat": {"own_embedding": True},
}
KEPT = list(range(0, 300, 3))


def plain_experts(block, hidden_states, router_logits):
    """Stands for the expert kernels, on the block's own weights."""
    shared, weights = 0, router_logits.clamp(min=0)
    if hasattr(block, "gate"):  # Qwen3-Next, which sends each token to all experts here.
        shared, weights = (
            block.shared_expert(hidden_states),
            block.gate(hidden_states)[0].softmax(-1),
        )
    routed = block.experts.routed_experts
    gate, up = torch.einsum("th,eih->tei", hidden_states, routed.w13_weight).chunk(2, -1)
    inner = torch.nn.functional.silu(gate) * up * weights[..., None]
    return shared + torch.einsum("tei,ehi->th", inner, routed.w2_weight)


def target_and_draft_logits(platform, folder, settings):
    from vllm.forward_context import set_forward_context
    from vllm.v1.worker.gpu.spec_decode.mtp.speculator import MTPSpeculator

    from vllm_ext_ascend.models import startup

    startup._check_cpu_engine = lambda *_: None  # Its faults are in kernels that do not run here.
    options = {"dtype": "float32", "hf_overrides": {"ext_ascend": settings}, **MTP}
    with platform.configured(folder, enable_prefix_caching=False, **options) as config:
        if platform is ascend:  # Keep the experts' weights in the layout that they load in.
            from vllm_ascend.ops.fused_moe import routed_experts

            method = routed_experts.AscendUnquantizedFusedMoEMethod
            method.process_weights_after_loading = lambda *_: None
        target = platform.load_model(config)
        speculator = MTPSpeculator(config, torch.device("cpu"))
        speculator.load_model(target)
        drafter = speculator.model
        for model in (target, drafter):
            use_plain_attention(model)
            for block in model.modules():
                if hasattr(block, "experts"):
                    block.experts.forward = functools.partial(plain_experts, block)
        positions = torch.arange(len(TOKENS) - 1)
        with torch.inference_mode(), set_forward_context(None, config, num_tokens=len(positions)):
            hidden = target(torch.tensor(TOKENS[:-1]), positions)
            logits = target.compute_logits(hidden)
            output = drafter(torch.tensor(TOKENS[1:]), positions, hidden)
            classes = [type(model).__module__ for model in (target, drafter)]
            return logits, drafter.compute_logits(output[-1:]), classes


@pytest.mark.parametrize("name", VARIANTS)
def test_target_and_drafter(run, checkpoint, tmp_path, name):
    folder, file = checkpoint(name, **VARIANTS[name]), tmp_path / "vocab.safetensors"
    write_draft_vocab(file, KEPT, 300, load_tokenizer(folder))
    logits, draft, classes = run(target_and_draft_logits, folder, {"draft_vocab": str(file)})
    assert all(module.startswith("vllm_ext_ascend.") for module in classes)
    reference = Reference(folder)
    torch.testing.assert_close(logits, reference.logits(TOKENS[:-1]), atol=2e-4, rtol=0)
    assert_restricted(draft, reference.draft_logits(TOKENS, [0]), KEPT, tolerance=2e-4)


def test_a_slice_of_each_head_is_rotated_rightly_on_a_cpu():
    torch.testing.assert_close(*in_process(rotate_slices))
