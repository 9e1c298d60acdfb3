"""Converted experts on vllm-ascend's own W8A8 and W4A8, under the options of its tutorials.

A rotated weight that met an unrotated input on any of these paths would be far from Transformers.
"""

import importlib
import json
import os

import pytest
import requests
import torch
import transformers
from safetensors.torch import save_file

from tests.ascend.checks import NO_HOOK, assert_graphs_ran, case
from tests.layers.test_floats import ROUNDED
from tests.layers.test_int4_setting import with_experts_on_a_grid
from tests.layers.test_layouts import CT
from tests.layers.test_lora import decode_with
from tests.support import float_layouts, layouts, models, newest, oracle
from tests.support.decoding import assert_decodes_like, decode
from tests.support.engine import PROMPTS, EngineError, in_process, run_engine, with_engine
from tests.support.layouts import LINEARS, Spec
from tests.support.server import forked_server

RANKS = {"tensor_parallel_size": 2, "enable_expert_parallel": True}
FUSED = "grouped_matmul_swiglu_quant_weight_nz"
ROUTING, SECOND = "npu_moe_init_routing_v2", "npu_grouped_matmul"
BALANCING = {
    "dynamic_eplb": True,
    "expert_heat_collection_interval": 2,
    "algorithm_execution_interval": 1,
    "num_redundant_experts": 2,
}


def weights(setting):
    return {"hf_overrides": {"ext_ascend": {"weights": setting}}}


def vendor(**options):
    return {"additional_config": options}


def runs(calls, *wanted):
    return any(tuple(calls[i : i + len(wanted)]) == wanted for i in range(len(calls)))


@pytest.mark.parametrize(
    ("on", "calls", "options"),
    [
        case("A2", (ROUTING, FUSED, SECOND), dtype="bfloat16"),
        case("950", (ROUTING, SECOND, "npu_swiglu", "npu_dynamic_quant", SECOND)),
        case(
            "A3",
            ("npu_moe_distribute_dispatch_v2", FUSED, SECOND),
            **RANKS,
            **vendor(multistream_overlap_shared_expert=True, weight_nz_mode=2),
        ),
        case("A3", ("dispatch_ffn_combine",), **RANKS, **vendor(enable_fused_mc2=1)),
        case(
            "A2",
            (ROUTING, FUSED, SECOND),
            **RANKS,
            **vendor(enable_flashcomm1=True, enable_shared_expert_dp=True),
        ),
    ],
)
def test_the_vendors_operators_serve_converted_experts(tiny, on, calls, options):
    folder = tiny("deepseek_v3")
    decoded = run_engine(decode, folder, on=on, env=NO_HOOK, **weights("int8"), **options)
    assert_decodes_like(decoded, oracle.transformers_model(folder), ROUNDED)
    assert runs(decoded.activity["calls"], *calls)


def test_a_shared_expert_is_not_taken_for_the_vendors(tiny, tmp_path):
    folder = layouts.save(tiny("deepseek_v3"), tmp_path / "model", CT, {LINEARS: Spec(8, None)})
    decoded = run_engine(decode, folder, on="A2", **weights("int8"))
    assert_decodes_like(decoded, oracle.transformers_model(layouts.decoded(folder)), ROUNDED)
    assert FUSED in decoded.activity["calls"]


def placement(model):
    return [m.log2phy.tolist() for m in model.modules() if getattr(m, "log2phy", None) is not None]


def decode_as_experts_move(llm):
    before = llm.apply_model(placement)
    for _ in range(100):  # Another process plans the move.
        decode(llm, PROMPTS[:1])
        if llm.apply_model(placement) != before:
            decoded = decode(llm)
            with pytest.raises(Exception, match="experts that move between ranks cannot be reload"):
                llm.collective_rpc("reload_weights")
            return decoded
    pytest.fail("no expert moved")


def balanced(job, folder, options):
    """The vendor was imported before the variable was set, and so left this patch out."""
    os.environ["DYNAMIC_EPLB"] = "true"
    importlib.import_module("vllm_ascend.patch.platform.patch_multiproc_executor")
    return with_engine(job, folder, on="A3", **RANKS, **vendor(eplb_config=BALANCING), **options)


@pytest.mark.v0_30
@pytest.mark.parametrize("setting", ["int8", "int4"])
def test_experts_move_between_ranks(tmp_path, setting):
    folder = with_experts_on_a_grid(tmp_path, signs=1)
    models.edit_config(folder, num_experts_per_tok=2)
    busy = {"model.layers.1.mlp.gate.e_score_correction_bias": torch.tensor([0.0, 9, 9, 0])}
    models.edit_tensors(folder, lambda tensors: tensors.update(busy))
    decoded = in_process(balanced, decode_as_experts_move, folder, weights(setting), on="A3")
    assert_decodes_like(decoded, oracle.transformers_model(folder), ROUNDED)


@pytest.mark.skipif(not newest.IS_HERE, reason="vllm-ascend 0.30 reads these keys")
def test_keys_that_the_vendor_ignores_change_nothing(tiny):
    folder, options = tiny("deepseek_v3"), weights("int8") | vendor(eplb_config=BALANCING)
    decoded = run_engine(decode, folder, on="A3", **options)
    assert_decodes_like(decoded, oracle.transformers_model(folder), ROUNDED)


@pytest.mark.v0_30
def test_other_experts_cannot_move(tiny, tmp_path):
    folder = layouts.save(tiny("deepseek_v3"), tmp_path / "model", "awq", Spec(symmetric=False))
    with pytest.raises(EngineError, match=r"moves only W8A8 and W4A8 experts.*drop dynamic_eplb"):
        run_engine(
            repr, folder, on="A3", env={"DYNAMIC_EPLB": "true"}, **vendor(eplb_config=BALANCING)
        )


@torch.no_grad()
def test_an_adapter_on_experts(tmp_path):
    qwen3_moe(base := tmp_path / "base")
    merged, tensors = oracle.transformers_model(base), {}
    for expert in range(4):
        stack = merged.model.layers[1].mlp.experts
        parts = (*stack.gate_up_proj[expert].chunk(2), stack.down_proj[expert])
        for leaf, weight in zip(("gate_proj", "up_proj", "down_proj"), parts, strict=True):
            down, up = (
                torch.randn(shape) / 6 for shape in ((8, weight.shape[1]), (len(weight), 8))
            )
            name = f"base_model.model.model.layers.1.mlp.experts.{expert}.{leaf}"
            tensors |= {
                f"{name}.lora_A.weight": down.bfloat16(),
                f"{name}.lora_B.weight": up.bfloat16(),
            }
            weight += up.bfloat16().float() @ down.bfloat16().float()
    save_file(tensors, tmp_path / "adapter_model.safetensors")
    adapter = {"r": 8, "lora_alpha": 8, "target_modules": ["gate_proj", "up_proj", "down_proj"]}
    (tmp_path / "adapter_config.json").write_text(json.dumps(adapter))
    options = {"enable_lora": True, "lora_target_modules": ["experts"], "dtype": "bfloat16"}
    decoded, untuned = run_engine(
        decode_with, base, tmp_path, on="A2", **weights("int8"), **options
    )
    assert_decodes_like(decoded, merged, ROUNDED)
    assert_decodes_like(untuned, oracle.transformers_model(base), ROUNDED)


def qwen3_moe(folder):
    """Its heads are as wide as the vendor's fusion of their norms needs."""
    sizes = models.SMALL | models.EXPERTS | {"head_dim": 128, "mlp_only_layers": [0]}
    config = transformers.Qwen3MoeConfig(**sizes | {"shared_expert_intermediate_size": 0})
    models.save(transformers.Qwen3MoeForCausalLM, config, folder)


@pytest.mark.parametrize(
    ("on", "save", "options"),
    [
        pytest.param("A2", models.qwen3_next, {}, id="A2"),
        pytest.param("A3", qwen3_moe, RANKS, id="A3"),
    ],
)
def test_block_fp8_through_the_vendors_own_compiler(tmp_path, capsys, on, save, options):
    save(tmp_path / "dense")
    folder = float_layouts.save(tmp_path / "dense", tmp_path / "fp8")
    decoded = run_engine(decode, folder, on=on, graphs="by default", dtype="bfloat16", **options)
    assert_decodes_like(decoded, oracle.transformers_model(layouts.decoded(folder)), ROUNDED)
    assert_graphs_ran(decoded, on, {"graphs": True})
    assert "enable_npugraph_ex is enabled" in capsys.readouterr().out
    assert FUSED in decoded.activity["calls"]


def test_data_parallel_replicas_share_their_experts(tmp_path):
    qwen3_moe(folder := tmp_path / "model")
    flags = ["--data-parallel-size", "2", "--api-server-count", "1", "--enable-expert-parallel"]
    # The replicas must also take the cache's scales in step.
    flags += ["--hf-overrides", json.dumps({"ext_ascend": {"weights": "int8", "cache": "int8"}})]
    body = {
        "prompt": PROMPTS[1],
        "max_tokens": 1,
        "logprobs": 5,
        "return_tokens_as_token_ids": True,
    }
    with forked_server(folder, tmp_path / "log", *flags, on="A2", plain=True) as url:
        reply = requests.post(f"{url}/v1/completions", json=body, timeout=300).json()
    (found,) = reply["choices"][0]["logprobs"]["top_logprobs"]
    expected = oracle.next_logits(folder, PROMPTS[1:2])[0].log_softmax(-1)
    wanted = {name: float(expected[int(name.rpartition(":")[2])]) for name in found}
    assert found == pytest.approx(wanted, abs=ROUNDED)
