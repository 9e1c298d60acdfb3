"""Wrong answers of stock vLLM, which the plugin mends with nothing asked of it."""

from unittest import mock

import pytest
import torch

from tests.mtp import checks
from tests.mtp.reference import Reference
from tests.support import layouts, models, mtp_models, oracle
from tests.support.decoding import assert_decodes_like, decode
from tests.support.engine import PROMPTS, EngineError, engines, in_process, run_engine


def rotate_slices():
    from vllm.config import VllmConfig, set_current_vllm_config
    from vllm.model_executor.layers.rotary_embedding import get_rope
    from vllm.plugins import load_general_plugins

    load_general_plugins()
    with set_current_vllm_config(VllmConfig(compilation_config={"custom_ops": ["all"]})):
        rope = get_rope(64, max_position=16, is_neox_style=False, dtype=torch.float32)
    query, key = (torch.randn(5, 4, 192)[..., 128:] for _ in range(2))
    angles = torch.arange(5)[:, None, None] * 1e4 ** -(torch.arange(32) / 32)
    turns = torch.polar(torch.ones_like(angles), angles)
    pairs = (torch.view_as_complex(x.unflatten(-1, (32, 2)).contiguous()) for x in (query, key))
    expected = [torch.view_as_real(x * turns).flatten(-2) for x in pairs]
    return list(rope(torch.arange(5), query, key)), expected


@pytest.mark.skipif(torch.accelerator.is_available(), reason="for the CPU engine")
def test_a_slice_of_each_head_is_rotated_rightly():
    torch.testing.assert_close(*in_process(rotate_slices))


def add_an_outlier(tensors):
    """One input of each MLP grows a thousandfold, and no weight reads it."""
    for name, tensor in tensors.items():
        if "post_attention_layernorm" in name:
            tensor[0] = 1000
        if "gate_proj" in name or "up_proj" in name:
            tensor[:, 0] = 0


@pytest.mark.skipif(
    not torch.cpu._is_avx512_supported() or torch.accelerator.is_available(),
    reason="it needs vLLM's int4 kernel for the CPU, which needs AVX-512",
)
@pytest.mark.v0_30
def test_an_outlier_does_not_spoil_w4a16_on_vllms_own_kernel(tmp_path):
    models.untied_llama(tmp_path / "dense")
    models.edit_tensors(tmp_path / "dense", add_an_outlier)
    folder = layouts.save(tmp_path / "dense", tmp_path / "model", "gptq", layouts.Spec())
    decoded = run_engine(decode, folder, PROMPTS, dtype="bfloat16")
    assert_decodes_like(decoded, oracle.transformers_model(layouts.decoded(folder)), 0.15)


def build_stocks_int4_experts():
    from vllm.model_executor.layers.fused_moe.experts.cpu_moe import CPUExpertsInt4
    from vllm.plugins import load_general_plugins

    load_general_plugins()
    return type(CPUExpertsInt4(mock.Mock(), mock.Mock())).__name__


@pytest.mark.skipif(torch.accelerator.is_available(), reason="for the CPU engine")
def test_w4a16_experts_round_their_inputs_only_when_asked():
    with pytest.raises(EngineError, match="pass --quantization ext_ascend, or set VLLM_CPU_INT4"):
        in_process(build_stocks_int4_experts)
    assert (
        in_process(build_stocks_int4_experts, env={"VLLM_CPU_INT4_W4A8": "1"}) == "CPUExpertsInt4"
    )


def backend_with_amx(folder, dtype, backend=None):
    from vllm.engine.arg_utils import EngineArgs

    torch.cpu._is_amx_tile_supported = lambda: True
    arguments = EngineArgs(str(folder), enforce_eager=True, dtype=dtype, attention_backend=backend)
    chosen = arguments.create_engine_config().attention_config.backend
    return chosen and chosen.name


@pytest.mark.skipif(torch.accelerator.is_available(), reason="for the CPU engine")
def test_latent_attention_gets_amx_only_in_bf16(tiny):
    """The machine poses as one with AMX."""
    folder = tiny("deepseek_v3")
    for dtype, backend in {"bfloat16": None, "float16": "CPU_MLA", "float32": "CPU_MLA"}.items():
        assert in_process(backend_with_amx, folder, dtype) == backend
    with pytest.raises(EngineError, match="float16; pass --dtype bfloat16"):
        in_process(backend_with_amx, folder, "float16", "AMX_MLA")


def decode_after_a_refused_reload(llm):
    with pytest.raises(Exception, match="with --attention-backend CPU_MLA"):
        llm.collective_rpc("reload_weights")
    return decode(llm, PROMPTS)


@pytest.mark.v0_30
@pytest.mark.skipif(not torch.cpu._is_amx_tile_supported(), reason="it needs AMX")
def test_latent_attention_on_amx_is_not_left_half_reloaded(tiny):
    folder = tiny("deepseek_v3")
    decoded = run_engine(decode_after_a_refused_reload, folder, dtype="bfloat16")
    assert_decodes_like(decoded, oracle.transformers_model(folder), 0.15)


def decode_and_draft(llm):
    return decode(llm, checks.PROMPTS[1:4], steps=8), checks.first_draft(llm)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_latent_attention_beside_drafts_in_16_bits(tmp_path, dtype):
    mtp_models.longcat(tmp_path, mixing=0.25)
    options = {"drafts": 2, "dtype": dtype, "logprobs_mode": "raw_logprobs"}
    decoded, draft = checks.run(decode_and_draft, tmp_path, **options)
    assert_decodes_like(decoded, (reference := Reference(tmp_path)).target, 0.15)
    checks.assert_right_draft(draft, reference)


def one_token_after_others(llm):
    """Every slot has had an owner by then, and the last prompt joins a running request."""
    for _ in range(2):
        decode(llm, [PROMPTS[1]] * 4, steps=2)
    return [decode(llm, prompts) for prompts in ([[9]], [PROMPTS[0], [11]])]


@pytest.mark.parametrize("on", engines("cpu", "cuda", "npu"))
def test_a_prompt_of_one_token_gets_no_other_requests_state(tmp_path, on):
    mtp_models.qwen3_next(tmp_path, mixing=1.0)
    options = {"dtype": "bfloat16", "num_gpu_blocks_override": 7, "max_model_len": 32}
    for decoded in run_engine(one_token_after_others, tmp_path, on=on, **options):
        assert_decodes_like(decoded, oracle.transformers_model(tmp_path), 0.15)


def one_token_beside_drafts(llm):
    """The first prompt ends at the context limit, and the last takes its place."""
    return decode(llm, [PROMPTS[2][:31], PROMPTS[0], [9]], steps=8)


@pytest.mark.parametrize("on", engines("cpu", "A2", "cuda", "npu"))
def test_a_prompt_of_one_token_beside_drafts_takes_in_no_padding(tmp_path, on):
    mtp_models.qwen3_next(tmp_path, mixing=1.0)
    options = {"dtype": "bfloat16", "max_num_seqs": 2, "max_model_len": 32}
    options["speculative_config"] = {"method": "mtp", "num_speculative_tokens": 2}
    decoded = run_engine(one_token_beside_drafts, tmp_path, on=on, **options)
    assert_decodes_like(decoded, oracle.transformers_model(tmp_path), 0.15)
