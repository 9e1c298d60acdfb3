"""Quantized routed experts through whole engines, against Transformers on the decoded weights."""

import json

import pytest
import torch

from tests.ascend.checks import NO_HOOK
from tests.layers.test_layouts import CT, assert_serves
from tests.mtp import checks
from tests.mtp.reference import Reference
from tests.support import layouts, models, mtp_models
from tests.support.decoding import assert_decodes_like, decode
from tests.support.engine import configured, engines, half_dtype, in_process, run_engine
from tests.support.layouts import LINEARS, Spec

EXPERTS = r".*\.experts\.\d+\."
TWO_RANKS = {"tensor_parallel_size": 2}
# DeepSeek-V3 has latent attention, and shared experts beside the routed ones.
CASES = {
    "awq": ("awq", Spec(symmetric=False)),
    "gptq-int8": (
        "gptq",
        {EXPERTS: Spec(8, 32, symmetric=False), LINEARS: Spec(4, 64, desc_act=True)},
    ),
    "w8a16": (CT, Spec(8, None)),
    "w8a8": (CT, {EXPERTS: Spec(8, None, w8a8=True), LINEARS: Spec(4, 32)}),
}


@pytest.mark.parametrize(
    ("on", "case", "options"),
    [
        ("cpu", "awq", {"enable_expert_parallel": True, **TWO_RANKS}),
        ("cpu", "gptq-int8", {}),
        ("A2", "awq", TWO_RANKS),
        ("A2", "gptq-int8", {}),
        ("A2", "w8a16", {"graphs": True}),
        ("A2", "w8a8", {"enable_expert_parallel": True, **TWO_RANKS}),
        ("950", "awq", {}),
        *(pytest.param(d, "awq", {}, marks=getattr(pytest.mark, d)) for d in ("cuda", "npu")),
    ],
    ids=str,
)
def test_experts_give_the_right_answers(tiny, tmp_path, capsys, on, case, options):
    folder = layouts.save(tiny("deepseek_v3"), tmp_path / "model", *CASES[case])
    # Latent attention holds `kv_b_proj` dense, which is most of so small a model.
    assert_serves(folder, on, 0.08 if case == "w8a8" else 0.03, most=None, env=NO_HOOK, **options)
    if on != "cuda":
        lines = [
            line for line in capsys.readouterr().out.splitlines() if "experts.w13: int" in line
        ]
        kernel = "cpu" if on == "cpu" else "vllm-ascend's W8A8" if case == "w8a8" else "grouped"
        assert kernel in lines[0].rpartition(" on the ")[2]
        assert float(lines[0].split()[-5]) < (0.33 if case == "awq" else 0.65)


def test_experts_in_vllms_default_compiled_mode(tiny, tmp_path):
    folder = layouts.save(tiny("deepseek_v3"), tmp_path / "model", *CASES["gptq-int8"])
    env = {"VLLM_CACHE_ROOT": str(tmp_path / "cache")}
    assert_serves(folder, "cpu", 0.03, most=None, env=env, enforce_eager=False)
    assert any((tmp_path / "cache" / "torch_compile_cache").iterdir())


def speculate(llm):
    decoded = decode(llm, checks.PROMPTS[1:4], steps=8)
    return decoded, checks.acceptance(llm), checks.first_draft(llm)


@pytest.mark.parametrize("on", engines("cpu", "A2", "cuda", "npu"))
@pytest.mark.parametrize("name", ["qwen3_next", "longcat"])
def test_int4_experts_with_mtp(tmp_path, name, on):
    getattr(mtp_models, name)(tmp_path / "dense", 0.25)
    specs = {rf"{EXPERTS}|.*\.(q_a|kv_a|q|k|v|o)_proj|.*\.gate$": Spec(4, 64)}
    folder = layouts.save(tmp_path / "dense", tmp_path / "model", CT, specs)
    dtype = checks.DTYPES[name] if on == "cpu" else half_dtype(folder, on)
    decoded, acceptance, draft = run_engine(
        *(speculate, folder),
        on=on,
        dtype=dtype,
        quantization="ext_ascend",
        speculative_config={"method": "mtp", "num_speculative_tokens": 2},
        max_model_len=64,
        max_num_batched_tokens=64,
        disable_log_stats=False,
    )
    reference = Reference(layouts.decoded(folder))
    assert_decodes_like(decoded, reference.target, 1.5 * checks.TOLERANCE[dtype])
    checks.assert_right_draft(draft, reference)
    assert acceptance > 0.15


def handed_to_vllms_kernels(folder, quantization):
    """Load the experts as on a GPU, with a double in place of vLLM's choice of kernel."""
    from vllm.model_executor.layers.fused_moe import RoutedExperts
    from vllm.model_executor.model_loader import get_model

    from vllm_ext_ascend.layers import methods
    from vllm_ext_ascend.layers.experts import cuda, fused

    upstream = cuda.upstream
    upstream.select_wna16_moe_backend = lambda **_: (upstream.WNA16MoEBackend.TRITON, None)
    upstream.CompressedTensorsWNA16MoEMethod.process_weights_after_loading = lambda *_: None
    upstream.CompressedTensorsWNA16MoEMethod.is_monolithic = False
    fused._can_run_alone = lambda _: False
    methods.KernelExpertsMethod = cuda.VllmExpertsMethod
    with configured(folder, quantization=quantization, dtype="bfloat16") as config:
        (layer,) = (
            m for m in get_model(vllm_config=config).modules() if isinstance(m, RoutedExperts)
        )
    return {
        name: p.data
        for name, p in layer.named_parameters()
        if "_weight_" in name and "shape" not in name
    }


@pytest.mark.skipif(torch.accelerator.is_available(), reason="a device serves them instead")
def test_a_gpu_gets_what_vllms_own_loader_would_give_it(tiny, tmp_path):
    specs = {EXPERTS: Spec(symmetric=False)}
    folder = layouts.save(tiny("deepseek_v3"), tmp_path / "model", CT, specs)
    config = json.loads((folder / "config.json").read_text())["quantization_config"]
    config["config_groups"]["group_0"]["targets"] = [f"re:{EXPERTS}"]
    models.edit_config(folder, quantization_config=config)
    stock, ours = (in_process(handed_to_vllms_kernels, folder, q) for q in (None, "ext_ascend"))
    assert len(stock) == 6
    torch.testing.assert_close(ours, stock, atol=0, rtol=0)
