"""What the front end settles so that vllm-ascend can run a model, and what it says about that."""

import json
import shutil

import pytest
import torch
import transformers

from tests.ascend.checks import TOLERANCE
from tests.families.published.glm5_next import TEXT
from tests.support import layouts, models, mtp_models, newest, oracle
from tests.support.decoding import assert_decodes_like, decode
from tests.support.engine import PROMPTS, WITHOUT_PLUGIN, EngineError, in_process, run_engine
from tests.support.layouts import Spec

BF16, FP16 = torch.bfloat16, torch.float16
EXPERTS, ATTENTION = r".*\.experts\.\d+\.", r".*\.[qkvo]_proj"
FUSED = {"additional_config": {"enable_fused_mc2": 1}, "enable_expert_parallel": True}

AS_INT8 = {"hf_overrides": {"ext_ascend": {"weights": "int8"}}}


@pytest.fixture(scope="module")
def folders(tiny, tmp_path_factory):
    root = tmp_path_factory.mktemp("start-up")

    def in_float16(name, source, **changes):
        models.edit_config(shutil.copytree(tiny(source), root / name), dtype="float16", **changes)
        return root / name

    hybrid = in_float16("hybrid", "qwen3_next")
    zero_points = Spec(symmetric=False)
    mtp_models.to_block_fp8(in_float16("fp8", "llama"), lambda name: "o_proj" in name, [])
    moe = transformers.Qwen3MoeConfig(**models.SMALL, **models.EXPERTS)
    models.save(transformers.Qwen3MoeForCausalLM, moe, root / "moe")
    return {
        "drafter": layouts.save(root / "moe", root / "drafter", "awq", {EXPERTS: zero_points}),
        "hybrid": hybrid,
        "multimodal": in_float16("multimodal", "qwen3_5"),
        "attentive": in_float16("attentive", "qwen3_next", layer_types=["full_attention"] * 2),
        "llama": in_float16("llama", "llama"),
        "awq": layouts.save(hybrid, root / "awq", "awq", {f"{EXPERTS}|{ATTENTION}": zero_points}),
        "dense experts": layouts.save(hybrid, root / "attention", "awq", {ATTENTION: zero_points}),
        "w4a16": layouts.save(tiny("llama"), root / "w4a16", "compressed-tensors", Spec()),
        "block FP8": root / "fp8",
        "fp8_int4": tiny("llama", quantized=True),
    }


def settle(*cases):
    """For each folder and its options: the dtype and the fusion that workers get, or the error."""
    from vllm import EngineArgs

    def outcome(folder, options):
        arguments = EngineArgs(str(folder), enforce_eager=True, max_model_len=128, **options)
        try:
            config = arguments.create_engine_config()
        except ValueError as error:
            return str(error)
        return config.model_config.dtype, config.additional_config.get("enable_fused_mc2")

    return [outcome(*case) for case in cases]


def test_a_float16_awq_hybrid_with_a_tutorials_options(folders, capsys):
    options = {"on": "A3", "dtype": "auto", "tensor_parallel_size": 2, **FUSED}
    decoded = run_engine(decode, folders["awq"], PROMPTS[:2], **options)
    reference = oracle.transformers_model(layouts.decoded(folders["awq"]))
    assert_decodes_like(decoded, reference, TOLERANCE["bfloat16"])
    assert "recurrent_gated_delta_rule" in decoded.activity["calls"]
    log = capsys.readouterr().out
    assert "runs in bfloat16, not float16" in log
    assert "enable_fused_mc2 is turned off" in log


@pytest.mark.parametrize(("on", "recurrent"), [("A2", BF16), ("950", BF16), ("310P", FP16)])
def test_only_a_gated_delta_net_changes_its_dtype(folders, on, recurrent):
    cases = [(folders[name], {}) for name in ("hybrid", "multimodal", "attentive", "llama")]
    dtypes = [dtype for dtype, _ in in_process(settle, *cases, on=on)]
    assert dtypes == [recurrent, recurrent, FP16, FP16]


def test_a_dtype_that_the_kernels_lack_is_refused_with_a_fix(folders):
    hybrid, llama = folders["hybrid"], folders["llama"]
    drafter = {"model": str(hybrid), "method": "draft_model", "num_speculative_tokens": 1}
    half_cache, fixed_state = {"mamba_cache_dtype": "float16"}, {"mamba_ssm_cache_dtype": "float32"}
    *refused, state, cache, first_fix, second_fix = in_process(
        settle,
        (hybrid, {"dtype": "float16"}),
        (hybrid, {"dtype": torch.float32}),
        (llama, {"speculative_config": drafter}),
        (hybrid, {"mamba_ssm_cache_dtype": "float16"}),
        (hybrid, half_cache),
        (hybrid, {"dtype": "bfloat16"}),
        (hybrid, fixed_state),
        on="A2",
    )
    assert all("gated delta net" in line and "pass --dtype bfloat16" in line for line in refused)
    assert "pass --mamba-ssm-cache-dtype float32" in state
    assert "drop --mamba-cache-dtype" in cache
    assert first_fix == second_fix == (BF16, None)


def test_the_fusion_is_turned_off_only_for_experts_that_are_not_int8(folders):
    drafter = {"model": str(folders["drafter"]), "num_speculative_tokens": 1}
    cases = [(folders[name], FUSED) for name in ("hybrid", "dense experts", "awq")]
    cases += [
        (folders["hybrid"], FUSED | more) for more in (AS_INT8, {"speculative_config": drafter})
    ]
    forced = folders["awq"], {"moe_backend": "deep_gemm_mega_moe"}
    *settled, refusal = in_process(settle, *cases, forced, on="A3")
    assert settled == [(BF16, fusion) for fusion in (1, 1, 0, 1, 0)]
    assert "drop --moe-backend" in refusal


def test_options_that_would_read_our_weights_raw_are_refused(folders, tiny, tmp_path):
    models.edit_config(sparse := shutil.copytree(tiny("deepseek_v3"), tmp_path / "m"), index_topk=8)
    dsa, xlite = {"enable_dsa_cp": True}, {"xlite_graph_config": {"enabled": True}}
    cases = (
        (sparse, dsa),
        (folders["llama"], xlite),
        (folders["llama"], dsa),
        (sparse, {"enable_fused_mc2": 3}),
    )
    first, second, ignored, shared = in_process(
        settle, *((folder, AS_INT8 | {"additional_config": x}) for folder, x in cases), on="A3"
    )
    assert "drop enable_dsa_cp" in first
    assert "drop xlite_graph_config" in second
    assert "set it to 2" in shared
    if newest.IS_HERE:  # vllm-ascend 0.35 has no such option.
        assert "enable_dsa_cp\n  Unexpected keyword argument" in ignored
    else:
        assert ignored == (FP16, None)


@pytest.mark.v0_30
def test_the_vendor_gives_no_advice_about_our_checkpoints(folders, capsys):
    advice = ("consider using '--quantization", "will be loaded as float")
    cases = [(folders[name], {}) for name in ("w4a16", "awq", "fp8_int4", "block FP8")]
    cases.append((folders["llama"], AS_INT8))
    assert all(isinstance(each, tuple) for each in in_process(settle, *cases, on="A2"))
    log = capsys.readouterr().out
    assert not any(words in log for words in advice)
    in_process(settle, (folders["llama"], {}), on="A2")
    assert advice[1] in capsys.readouterr().out


def test_stock_leaves_a_hybrid_in_float16(folders):
    """Once this fails, the hook that chooses the dtype can go."""
    settled = in_process(settle, (folders["hybrid"], {}), on="A2", env=WITHOUT_PLUGIN)
    assert settled == [(FP16, None)]


@pytest.mark.v0_30
def test_glm_is_refused_a_context_in_which_its_indexer_would_choose_wrongly(tmp_path):
    config = {"architectures": ["Glm5NextForCausalLM"], "model_type": "glm5_next_text"}
    (tmp_path / "config.json").write_text(json.dumps(config | TEXT))
    options = {"hf_overrides": {"ext_ascend": {"weights": "int8"}}, "skip_tokenizer_init": True}
    with pytest.raises(EngineError, match=r"install vllm-ascend 0\.35, or pass --max-model-len 32"):
        run_engine(repr, tmp_path, on="A2", **options)
