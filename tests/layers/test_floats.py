"""FP8 and FP4 checkpoints through whole engines, against Transformers on the decoded weights."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

from tests.ascend.checks import NO_HOOK
from tests.layers.test_layouts import assert_serves, decode_after_reload
from tests.layers.test_refusals import drop, fill
from tests.support import float_layouts, layouts, models, oracle
from tests.support.decoding import assert_decodes_like
from tests.support.engine import EngineError, engines, run_engine
from vllm_ext_ascend.errors import InputError
from vllm_ext_ascend.files.shards import Checkpoint, Header
from vllm_ext_ascend.weights.layout import Role
from vllm_ext_ascend.weights.layouts import layout_of
from vllm_ext_ascend.weights.weight import QuantizedWeight

# The largest error among thousands of log-probabilities. Rounding to int8 gives up to 0.15.
EXACT, ROUNDED = 0.03, 0.2
UP = "model.layers.1.mlp.up_proj"
# Every projection of the small models ends in a partial block, and so does each rank's share.
BLOCK = (48, 80)
TWO_RANKS = {"tensor_parallel_size": 2}


@pytest.fixture(scope="module")
def sound(tiny, tmp_path_factory):
    root = tmp_path_factory.mktemp("floats")
    return {
        kind: float_layouts.save(tiny("llama"), root / kind, kind, block=BLOCK)
        for kind in float_layouts.KINDS
    }


def opened(folder):
    beside = folder / "hf_quant_config.json"
    config = json.loads((beside if beside.exists() else folder / "config.json").read_text())
    return layout_of(config.get("quantization_config", config)), Checkpoint(str(folder))


@pytest.mark.parametrize("kind", float_layouts.KINDS)
def test_every_value_is_read_exactly(sound, kind):
    layout, checkpoint = opened(sound[kind])
    expected = load_file(layouts.decoded(sound[kind]) / "model.safetensors")
    modules = layout.read(checkpoint.headers())
    assert len(modules) == 14
    for name, module in modules.items():
        parts = {
            role: layout.convert(module, leaf, checkpoint.read(f"{name}.{leaf}"))
            for leaf, role in module.leaves.items()
        }
        weight = QuantizedWeight(module.scheme, parts[Role.CODES], parts[Role.SCALES])
        values = weight.dequantize() * parts.get(Role.FACTOR, 1)
        torch.testing.assert_close(values, expected[f"{name}.weight"], rtol=1e-6, atol=0)


@pytest.mark.parametrize("kind", float_layouts.KINDS)
def test_any_missing_misshapen_or_damaged_tensor_is_named(sound, kind):
    layout, checkpoint = opened(sound[kind])
    headers = checkpoint.headers()
    module = layout.read(headers)[UP]
    for leaf, role in module.leaves.items():
        name = f"{UP}.{leaf}"
        if role is Role.NONE:
            continue
        with pytest.raises(InputError, match=f"{name} is missing"):
            layout.read({n: h for n, h in headers.items() if n != name})
        for other in (Header("F64", headers[name].shape), Header(headers[name].dtype, (3, 5, 7))):
            with pytest.raises(InputError, match=rf"{name} is .* needs"):
                layout.read(headers | {name: other})
        if role is not Role.CODES:
            tensor = checkpoint.read(name)
            layout.check(module, leaf, tensor)
            bad = [255] if tensor.dtype == torch.uint8 else [torch.nan, -1, 0]
            for value in [*bad, *[torch.inf] * (tensor.element_size() > 1)]:
                damaged = torch.full(tensor.shape, value).to(tensor.dtype)
                with pytest.raises(InputError, match=f"{name} is negative, zero or not finite"):
                    layout.check(module, leaf, damaged)


def test_fp8_that_no_module_owns_never_reaches_a_dense_parameter(sound):
    layout, checkpoint = opened(sound["fp8-block"])
    stacked = {"model.layers.0.mlp.experts.down_proj": Header("F8_E4M3", (4, 64, 64))}
    with pytest.raises(InputError, match=r"experts\.down_proj is F8_E4M3 .* experts one by one"):
        layout.read(checkpoint.headers() | stacked)


@pytest.mark.parametrize(
    ("on", "kind", "options", "kernel"),
    [
        ("A2", "fp8-block", {"graphs": True, **TWO_RANKS}, "rotate-quant"),
        ("A3", "ct-tensor", {"dtype": "bfloat16"}, "rotate-quant"),
        ("A2", "modelopt", {}, "rotate-quant"),
        ("310P", "ct-mxfp4", {}, "weight-quant"),
        ("950", "ct-nvfp4", {}, "matmul + quant"),
        ("cpu", "ct-nvfp4", TWO_RANKS, "cpu"),
        *(pytest.param("npu", "fp8-block", {}, "", marks=pytest.mark.npu),),
    ],
    ids=str,
)
def test_it_is_served_on_the_chips_kernel(sound, capsys, on, kind, options, kernel):
    tolerance = EXACT if on == "cpu" else ROUNDED
    decoded = assert_serves(sound[kind], on, tolerance, most=None, **options)
    log = capsys.readouterr().out
    (line, *_) = (line for line in log.splitlines() if "Layer mlp.gate_up_proj: FP" in line)
    assert f" on the {kernel}" in line
    assert ("rotated" in line) == (on not in ("310P", "cpu"))
    assert float(line.split()[-5]) <= 0.52
    assert "failed its check" not in log
    assert ("8-bit KV cache are not used" in log) == (kind == "modelopt")
    if "graphs" in options:
        assert decoded.activity["replays"]
        assert not decoded.activity["waits"]


@pytest.mark.parametrize(
    ("on", "kind", "options", "kernel"),
    [
        ("A2", "fp8-block", TWO_RANKS, "vllm-ascend's W8A8"),
        ("A2", "ct-nvfp4", {"enable_expert_parallel": True, **TWO_RANKS}, "vllm-ascend's W8A8"),
        ("cpu", "fp8-tensor", {}, "the cpu"),
    ],
    ids=str,
)
def test_experts_and_latent_attention(tiny, tmp_path, capsys, on, kind, options, kernel):
    folder = float_layouts.save(tiny("deepseek_v3"), tmp_path / "model", kind, block=BLOCK)
    assert_serves(folder, on, EXACT if on == "cpu" else ROUNDED, None, env=NO_HOOK, **options)
    lines = capsys.readouterr().out.splitlines()
    assert f" on {kernel} kernel" in next(line for line in lines if "experts.w13: FP" in line)


@pytest.mark.parametrize("on", engines("A2", "npu"))
def test_converted_weights_can_be_reloaded(sound, tmp_path, on):
    models.llama(tmp_path / "dense", seed=1)
    other = float_layouts.save(tmp_path / "dense", tmp_path / "other", "ct-nvfp4")
    decoded = run_engine(decode_after_reload, sound["ct-nvfp4"], other, on=on)
    assert_decodes_like(decoded, oracle.transformers_model(layouts.decoded(other)), ROUNDED)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (drop(f"{UP}.weight_scale"), f"{UP}.weight_scale_inv is missing"),
        (fill(f"{UP}.weight_scale_inv", torch.inf), f"{UP}.weight_scale_inv is .* not finite"),
        (fill(f"{UP}.weight", torch.nan), f"{UP}.weight holds NaN"),
    ],
    ids=["missing", "scale", "code"],
)
def test_damage_stops_start_up(sound, tmp_path, damage, message):
    folder = shutil.copytree(sound["fp8-block"], tmp_path / "model")
    models.edit_tensors(folder, damage)
    with pytest.raises(EngineError, match=message):
        run_engine(repr, folder, on="A2")
