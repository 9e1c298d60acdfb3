"""`"weights": "int4"`: routed experts as rotated W4A8, and the other layers as int8."""

import pytest
import torch
from scipy.linalg import hadamard

from tests.ascend.checks import NO_HOOK, case, on_devices
from tests.layers.test_floats import ROUNDED
from tests.layers.test_int8_setting import EXPERT_RANKS
from tests.layers.test_layouts import decode_after_reload
from tests.layers.test_refusals import drop
from tests.support import layouts, models, oracle
from tests.support.decoding import assert_decodes_like, decode
from tests.support.engine import EngineError, engines, run_engine
from tests.support.layouts import Spec
from vllm_ext_ascend.planning.options import Options
from vllm_ext_ascend.weights.conversion import converted
from vllm_ext_ascend.weights.rotation import rotation_matrix
from vllm_ext_ascend.weights.scheme import INT8, W4A8, Inputs, Scheme

INT4 = {"hf_overrides": {"ext_ascend": {"weights": "int4"}}, "env": NO_HOOK}
HALF = torch.bfloat16
TABLES = ("model.embed_tokens.weight", "lm_head.weight")
ROTATED = Scheme(4, inputs=Inputs.INT8, rotation=256)


def with_experts_on_a_grid(folder, seed=0, signs=0):
    """Rotated, each row is int4 codes times a scale, so the right rounding loses nothing.

    So are the tables' rows, in int8.
    """

    def plant(tensors):
        peaks = {name: 7 for name in tensors if ".experts." in name}
        for name, peak in (peaks | dict.fromkeys(TABLES, 127)).items():
            rows, columns = tensors[name].shape
            codes = torch.randint(-peak, peak + 1, (rows, columns)).double()
            codes[:, 0] = peak
            values = codes @ torch.tensor(hadamard(columns)).double()
            values *= rotation_matrix(columns, signs)[:, 0].sign()
            size = tensors[name].float().norm(dim=1, keepdim=True)
            tensors[name] = (values * size / values.norm(dim=1, keepdim=True)).bfloat16()

    models.deepseek_v3(folder, seed)
    models.edit_tensors(folder, plant)
    return folder


@pytest.fixture
def folder(tmp_path, on):
    return with_experts_on_a_grid(tmp_path / "dense", signs=signs_of(on))


def signs_of(on):
    return int(on in ("A2", "npu"))


@pytest.mark.parametrize(
    ("on", "options"),
    [
        case("cpu", dtype="float16"),
        case("A2", graphs=True, **EXPERT_RANKS),
        *on_devices(graphs=True),
    ],
)
def test_a_dense_checkpoint(folder, capsys, on, options):
    decoded = run_engine(decode, folder, on=on, **INT4, **options)
    assert_decodes_like(decoded, oracle.transformers_model(folder), ROUNDED)
    log = capsys.readouterr().out
    held = [line.partition(" Layer ")[2] for line in log.splitlines() if " Layer " in line]
    assert {("int4" in line, line.startswith("mlp.experts")) for line in held} == {
        (True, True),
        (False, False),
    }
    assert all("int8 inputs, rotated" in line for line in held if "embed_tokens" not in line)
    assert "failed its check" not in log


@pytest.mark.parametrize("on", ["A2"])
def test_a_quantized_checkpoint(folder, tmp_path, capsys, on):
    stored = layouts.save(folder, tmp_path / "model", "gptq", Spec(8, 32))
    decoded = run_engine(decode, stored, on=on, **INT4)
    assert_decodes_like(decoded, oracle.transformers_model(layouts.decoded(stored)), ROUNDED)
    assert "experts.w2: int8 g32 rounded to int4 per channel" in capsys.readouterr().out


@pytest.mark.parametrize("on", engines("A2", "cuda", "npu"))
def test_a_reload(folder, tmp_path, on):
    other = with_experts_on_a_grid(tmp_path / "other", seed=1, signs=signs_of(on))
    decoded = run_engine(decode_after_reload, folder, other, on=on, graphs=on == "cuda", **INT4)
    assert_decodes_like(decoded, oracle.transformers_model(other), ROUNDED)


def test_a_missing_expert_stops_start_up(tmp_path):
    damaged = with_experts_on_a_grid(tmp_path)
    models.edit_tensors(damaged, drop("experts.2.up_proj"))
    with pytest.raises(EngineError, match=r"a part of .*experts.*w13_weight is missing"):
        run_engine(repr, damaged, dtype="float16", **INT4)


def test_a_model_with_no_experts_is_refused(tiny):
    with pytest.raises(EngineError, match=r"(?s)the model has none.*vllm-ext-ascend quantize"):
        run_engine(repr, tiny("llama"), **INT4)


def relative_errors(matrix):
    values = converted(matrix, ROTATED, HALF).dequantize()
    return (values - matrix).norm(dim=1) / matrix.norm(dim=1).clamp(1e-30)


def test_rounding_comes_close_to_the_best_even_grid():
    """Sixteen even levels lose 0.1074 of a Gaussian at best (Max, 1960)."""
    torch.manual_seed(0)
    matrix = torch.randn(64, 2048) * torch.logspace(-6, 2, 64)[:, None]
    assert relative_errors(matrix).mean() < 0.111


def test_a_row_with_one_huge_weight_or_none_is_kept():
    torch.manual_seed(0)
    matrix = torch.randn(2, 4096) * torch.tensor([[1.0], [0.0]])
    matrix[0, 5] = 1e4
    assert relative_errors(matrix).tolist() == pytest.approx([0, 0], abs=0.01)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_which_scheme_experts_get(device):
    held = Options(device, int8_weights=True, int4_experts=True).experts
    assert held(None, 4096, 2048, HALF) == ROTATED
    assert held(None, 4096, 200, HALF) == INT8  # No block divides it.
    stored = Scheme(4, inputs=W4A8.inputs, rotation=64)
    assert held(stored, 4096, 2048, HALF) == stored
