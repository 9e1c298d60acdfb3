"""Both models on vllm-ascend's real layers, MoE code and proposer, with the NPU test double."""

import contextlib
import functools
import multiprocessing
import types
from unittest import mock

import pytest
import torch

from tests.mtp import checks
from tests.mtp.reference import Reference
from tests.support import models
from tests.support.ascend import devices
from tests.support.ascend import layers as ascend
from tests.support.ascend.operators import experts as moe_double
from tests.support.engine import EngineError
from tests.support.heads import assert_restricted
from vllm_ext_ascend.draft.vocab import write_draft_vocab
from vllm_ext_ascend.files.hub import load_tokenizer

TOKENS = checks.PROMPTS[2] + [11]
MTP = {"speculative_config": {"method": "mtp", "num_speculative_tokens": 1}}
NO_PLUGIN, TWO_LAYERS = {"VLLM_PLUGINS": ""}, {"hf_overrides": {"num_hidden_layers": 2}}
# vllm-ascend's gated delta net is Triton, which cannot run here.
VARIANTS = {
    "qwen3_next": {"layer_types": ["full_attention"] * 2},
    "longcat": {"own_embedding": True},
}


def load(config):
    """Add what the harness lacks for these models, then load."""
    own, gemma_norm = torch.ops._C_ascend, torch.ops._C_ascend.npu_gemma_rms_norm
    own.moe_gating_top_k = moe_double.moe_gating_top_k
    # vllm-ascend's attention hands its own kernel a slice, which torch_npu's would refuse.
    own.npu_gemma_rms_norm = lambda x, *rest: gemma_norm(x.contiguous(), *rest)
    return ascend.load_model(config)


def use_plain_attention(model):
    """Extend the harness's plain attention to the latent kind."""
    from vllm.model_executor.models.deepseek_v2 import DeepseekV2MLAAttention

    ascend.use_plain_attention(model)
    for module in model.modules():
        if isinstance(module, DeepseekV2MLAAttention):
            module.forward = types.MethodType(latent_attention, module)


def latent_attention(layer, positions, hidden_states, llama_4_scaling):
    sizes = layer.q_lora_rank, layer.kv_lora_rank, layer.qk_rope_head_dim
    q, kv, rope = layer.fused_qkv_a_proj(hidden_states)[0].split(sizes, -1)
    heads, nope = (layer.num_local_heads, -1), layer.qk_nope_head_dim
    q = layer.q_b_proj(layer.q_a_layernorm(q))[0].unflatten(-1, heads)
    kv = layer.kv_b_proj(layer.kv_a_layernorm(kv))[0].unflatten(-1, heads)
    q[..., nope:], rope = layer.rotary_emb(positions, q[..., nope:], rope[:, None])
    k = torch.cat([kv[..., :nope], rope.expand(-1, heads[0], -1)], -1)
    out = torch.nn.functional.scaled_dot_product_attention(
        *(x.transpose(0, 1) for x in (q, k, kv[..., nope:])), is_causal=True, scale=layer.scaling
    )
    return layer.o_proj(out.transpose(0, 1).flatten(1))[0]


@contextlib.contextmanager
def step(config):
    from vllm_ascend.ascend_forward_context import set_ascend_forward_context

    with torch.inference_mode(), set_ascend_forward_context(None, config, len(TOKENS) - 1):
        yield


def target_step(config, target):
    use_plain_attention(target)
    with step(config):
        return target(torch.tensor(TOKENS[:-1]), torch.arange(len(TOKENS) - 1))


def load_with_proposer(config):
    from vllm_ascend.spec_decode.eagle_proposer import AscendEagleProposer

    target = load(config)
    runner = mock.MagicMock(pin_memory=False, pcp_size=1, dcp_size=1, max_num_tokens=128)
    runner._use_aclgraph.return_value = False
    proposer = AscendEagleProposer(config, torch.device("cpu"), runner)
    proposer.load_model(target)
    return target, proposer


def draft_once(npu, folder, settings):
    overrides = {"ext_ascend": settings}
    with ascend.configured(folder, dtype="float32", hf_overrides=overrides, **MTP) as config:
        target, proposer = load_with_proposer(config)
        drafter, hidden = proposer.model, target_step(config, target)
        use_plain_attention(drafter)
        norms = {}

        def judge(name, forward, *inputs):
            with torch.profiler.profile() as profile:
                result = forward(*inputs)
            outermost = [event.name for event in profile.events() if event.cpu_parent is None]
            norms[name] = [name.rpartition("::")[2] for name in outermost]
            return result

        for name, module in drafter.named_modules():
            if "norm" in name and "self_attn" not in name:
                module.forward = functools.partial(judge, name.rpartition(".")[2], module.forward)
        with step(config):
            output = drafter(
                input_ids=torch.tensor(TOKENS[1:]),
                positions=torch.arange(len(hidden)),
                hidden_states=hidden,
                inputs_embeds=None,
            )
            logits = drafter.compute_logits(output[-1:])
            token, _ = proposer.compute_draft_token_ids(output[-1:])
        worker = types.SimpleNamespace(model_runner=mock.Mock(model=target, drafter=proposer))
        return logits, token.item(), norms, checks.drafter_tensors(worker)


@pytest.mark.parametrize("reduced", [False, True], ids=["full head", "draft_vocab"])
@pytest.mark.parametrize("name", VARIANTS)
def test_vendor_proposer_and_fused_norms(checkpoint, tmp_path, name, reduced):
    folder, file = checkpoint(name, **VARIANTS[name]), tmp_path / "vocab.safetensors"
    kept = list(range(0, 300, 3 if reduced else 1))
    write_draft_vocab(file, kept, 300, load_tokenizer(folder))
    settings = {"draft_vocab": str(file)} if reduced else {}
    logits, token, norms, tensors = ascend.run(draft_once, folder, settings)
    full = Reference(folder).draft_logits(TOKENS, [0])
    assert_restricted(logits, full, kept, tolerance=2e-4)
    assert token == kept[full[0, kept].argmax()]
    tables = {key: shape for key, (_, shape) in tensors.items() if "embed" in key or "head" in key}
    tables.pop("model.pre_fc_norm_embedding.weight", None)
    assert tables.pop("own_embedding.weight", None) == ((320, 128) if name == "longcat" else None)
    assert tables == (
        {"draft_head.weight": (100, 128), "draft_head.token_ids": (100,)} if reduced else {}
    )
    assert len(norms) == 5
    for norm, operators in norms.items():
        adds = norm in ("post_attention_layernorm", "norm", "final_layernorm")
        assert operators == ["npu_add_rms_norm" if adds else "npu_rms_norm"], norm


def with_stock_classes(npu, job, *arguments):
    """Get upstream's LongCat past its first fault on Ascend, to reach the next ones."""
    from vllm_ascend.patch.worker import patch_deepseek_v2

    patch_deepseek_v2.extract_layer_index = lambda _: 0
    return job(npu, *arguments)


def shares_head(npu, folder):
    with ascend.configured(folder, load_format="dummy", **TWO_LAYERS, **MTP) as config:
        target, proposer = load_with_proposer(config)
        return proposer.model.lm_head is target.lm_head


def test_upstream_qwen3_next_drafter_keeps_a_second_head(checkpoint):
    folder = checkpoint("qwen3_next", **VARIANTS["qwen3_next"])
    assert not ascend.run(shares_head, folder, env=NO_PLUGIN)


def test_upstream_longcat_fails_in_three_ways(copy_of):
    folder = copy_of("longcat")
    models.edit_tensors(folder, lambda all: [all.pop(name) for name in list(all) if "mtp" in name])
    with pytest.raises(EngineError, match="should only contain one integer"):
        ascend.run(shares_head, folder, env=NO_PLUGIN)
    with pytest.raises(EngineError, match="no attribute 'shared_head'"):
        ascend.run(with_stock_classes, shares_head, folder, env=NO_PLUGIN)
    with pytest.raises(EngineError, match="an id beyond the 6 experts"):
        ascend.run(with_stock_classes, target_logits, folder, TWO_LAYERS, env=NO_PLUGIN)


def target_logits(npu, folder, options, method=None):
    from vllm_ascend import ascend_forward_context as context

    with ascend.configured(folder, dtype="float32", **options) as config:
        context.set_mc2_tokens_capacity(config, 8, 2)
        context.set_mc2_mask(config, "cpu")
        if method:
            context.select_moe_comm_method = lambda *_, **__: context.MoECommType[method]
        target = load(config)
        return target.compute_logits(target_step(config, target)).tolist(), npu.calls


def on_two_ranks(npu, scratch, *arguments):
    """Run `target_logits` here and in a fork, joined by Gloo."""
    from vllm import distributed
    from vllm_ascend.ops.fused_moe import token_dispatcher

    join, split = (
        distributed.init_distributed_environment,
        distributed.ensure_model_parallel_initialized,
    )

    def run(rank):
        store = f"file://{scratch}/store"
        distributed.init_distributed_environment = lambda *_: join(2, rank, store, rank, "gloo")
        distributed.ensure_model_parallel_initialized = lambda *_: split(2, 1)
        return target_logits(npu, *arguments)

    # What only the device offers: its name, a communicator's name, and a histogram of integers.
    doubles = {
        "device": lambda _: torch.device("cpu"),
        "histc": lambda ids, bins, **_: ids.flatten().bincount(minlength=bins),
    }
    token_dispatcher.torch = types.SimpleNamespace(**vars(torch) | doubles)
    torch.distributed.ProcessGroupGloo.get_hccl_comm_name = lambda *_: "group"
    torch.distributed.all_gather = devices._uneven_all_gather
    other = multiprocessing.get_context("fork").Process(target=run, args=(1,))
    other.start()
    try:
        return run(0)
    finally:
        other.kill()


def assert_right_logits(logits, folder):
    expected = Reference(folder).logits(TOKENS[:-1])
    torch.testing.assert_close(torch.tensor(logits), expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize("name", VARIANTS)
def test_target(checkpoint, name):
    folder = checkpoint(name, **VARIANTS[name])
    logits, calls = ascend.run(target_logits, folder, {})
    assert_right_logits(logits, folder)
    assert calls.count("npu_moe_init_routing_v2") == 2


@pytest.mark.parametrize(
    ("method", "kernel"),
    [
        (None, "npu_moe_init_routing_v2"),
        ("ALLGATHER", "npu_moe_init_routing_v2"),
        ("MC2", "npu_moe_distribute_dispatch_v2"),
        ("ALLTOALL", "npu_moe_token_permute"),
    ],
    ids=["tensor parallel", "experts, all-gather", "experts, MC2", "experts, all-to-all"],
)
def test_identity_experts_on_two_ranks(checkpoint, tmp_path, method, kernel):
    folder = checkpoint("longcat")
    options = {"tensor_parallel_size": 2, "enable_expert_parallel": bool(method)}
    logits, calls = ascend.run(
        on_two_ranks, tmp_path, folder, options, method, chip="A3" if method else "A2"
    )
    assert_right_logits(logits, folder)
    assert kernel in calls


def route_under_graph_rules(npu, folder):
    with ascend.configured(folder, dtype="bfloat16") as config:
        moe, picked = load(config).model.layers[0].mlp, []

        def experts(hidden_states, router_logits):
            picked.append(moe.experts.router._select_experts(hidden_states, router_logits)[1])
            return hidden_states

        moe.experts.forward, hidden = experts, torch.randn(40, 128).bfloat16()
        with torch.no_grad(), npu.graph_rules():
            moe(hidden)
        return picked[0].unique().tolist()


def test_router_can_be_captured(checkpoint):
    assert ascend.run(route_under_graph_rules, checkpoint("longcat")) == list(range(6))


def configure(npu, folder, options):
    with ascend.configured(folder, **options):
        pass


@pytest.mark.parametrize(
    ("option", "options"),
    [
        ("--data-parallel-size", {"data_parallel_size": 2}),
        ("eplb_config", {"additional_config": {"eplb_config": {"dynamic_eplb": True}}}),
        ("enable_kvpp", {"additional_config": {"enable_kvpp": True}}),
        ("enable_fused_mc2", {"additional_config": {"enable_fused_mc2": 1}}),
    ],
)
def test_parallel_modes_that_are_refused(checkpoint, option, options):
    with pytest.raises(EngineError, match=f"not known to be right with {option}"):
        ascend.run(configure, checkpoint("longcat"), options)
