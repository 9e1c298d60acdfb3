"""Layers whose inputs can be massive keep them in 16 bits, on every rank and after a reload."""

import re

import pytest
import torch

from tests.ascend.checks import NO_HOOK
from tests.ascend.test_vendor_int8 import RANKS, weights
from tests.layers.test_floats import ROUNDED
from tests.layers.test_layouts import decode_after_reload
from tests.support import float_layouts, layouts, models, npu_double, oracle
from tests.support.decoding import assert_decodes_like, decode
from tests.support.engine import run_engine
from vllm_ext_ascend.kernels import Matmul
from vllm_ext_ascend.kernels.ascend.quant import RotateQuant
from vllm_ext_ascend.kernels.split import Kept, Split
from vllm_ext_ascend.weights.conversion import converted
from vllm_ext_ascend.weights.massive import THRESHOLD, peak_gain
from vllm_ext_ascend.weights.scheme import W8A8, rotated_for_ascend

LINEAR, EXPERTS = "model.layers.0.mlp", "model.layers.1.mlp.experts"


def with_massive_inputs(folder, seed=0, gain=32):
    """The last channel of the dense MLP and of the last two experts, which a second rank holds.

    Each is 1,024 times its size, and its column is zero, so the model is an ordinary one.
    """

    def plant(tensors):
        for mlp in (LINEAR, f"{EXPERTS}.2", f"{EXPERTS}.3"):
            tensors[f"{mlp}.gate_proj.weight"][-1] *= gain
            tensors[f"{mlp}.up_proj.weight"][-1] *= gain
            tensors[f"{mlp}.down_proj.weight"][:, -1] = 0

    models.deepseek_v3(folder, seed)
    models.edit_tensors(folder, plant)
    return folder


def named(log):
    return [set(names.split(", ")) for names in re.findall(r"which keep 16 bits: (.*)", log)]


def test_both_ranks_choose_the_same_layers(tmp_path, capsys):
    folder = with_massive_inputs(tmp_path)
    options = {"graphs": True, "env": NO_HOOK, **weights("int8"), **RANKS}
    decoded = run_engine(decode, folder, on="A2", **options)
    assert named(capsys.readouterr().out) == [{LINEAR, EXPERTS}] * 2
    assert_decodes_like(decoded, oracle.transformers_model(folder), ROUNDED)


INPUTS = torch.randn(16, 128, generator=torch.Generator().manual_seed(0)).half()


def loud_outputs(model):
    """The last channel's gate, and its up projection."""
    layer = model.model.layers[0].mlp.gate_up_proj
    return layer.quant_method.apply(layer, INPUTS)[:, [191, 383]]


def assert_loud_rows_are_exact(found, folder):
    tensors = oracle.decoded_tensors(folder)
    rows = torch.stack([tensors[f"{LINEAR}.{part}_proj.weight"][-1] for part in ("gate", "up")])
    expected = INPUTS.float() @ rows.T
    assert (found - expected).norm() < 1e-3 * expected.norm()


def decode_and_multiply(llm, *other):
    decoded = decode_after_reload(llm, *other) if other else decode(llm)
    return decoded, llm.apply_model(loud_outputs)[0]


def test_a_quantized_checkpoint(tmp_path, capsys):
    dense = with_massive_inputs(tmp_path / "dense")
    folder = float_layouts.save(dense, tmp_path / "model", "ct-channel")
    decoded, loud = run_engine(decode_and_multiply, folder, on="A2")
    assert_loud_rows_are_exact(loud, layouts.decoded(folder))
    assert named(capsys.readouterr().out) == [{LINEAR, EXPERTS}]
    assert_decodes_like(decoded, oracle.transformers_model(layouts.decoded(folder)), ROUNDED)


def test_a_reload_chooses_again(tiny, tmp_path, capsys):
    folders = tiny("deepseek_v3"), with_massive_inputs(tmp_path, seed=1)
    decoded, loud = run_engine(decode_and_multiply, *folders, on="A2", **weights("int8"))
    assert_loud_rows_are_exact(loud, folders[1])
    assert named(capsys.readouterr().out) == [{LINEAR, EXPERTS}]
    assert_decodes_like(decoded, oracle.transformers_model(folders[1]), ROUNDED)


@pytest.mark.parametrize("dim", [0, 1])
def test_what_is_kept_is_exact_and_can_be_rewritten(dim):
    torch.manual_seed(0)
    dense, x, bias = torch.randn(64, 128), torch.randn(3, 128).half(), torch.randn(64).half()
    held = converted(dense, rotated_for_ascend(W8A8, 128), x.dtype)
    rounded = held.dequantize()
    with npu_double.installed("A2") as double:
        inner = RotateQuant(Matmul.of(held, x.dtype), x.device)
        operands, picked = inner.prepare(held), torch.tensor([5, 9])
        split = Split(inner, Kept(dim, picked + 1, dense.index_select(dim, picked + 1)))
        split.rewrite(Kept(dim, picked, dense.index_select(dim, picked)))
        x[:, picked] *= 1000 if dim else 1
        with double.graph_rules():
            found = split.apply(x, operands, bias)
        split.rewrite(None)
        torch.testing.assert_close(split.apply(x, operands, None), inner.apply(x, operands, None))
    exact, own = x.float() @ dense.T + bias, slice(None) if dim else picked
    errors = [(y - exact)[:, own].norm() for y in (found, x.float() @ rounded.T + bias)]
    assert errors[0] < errors[1] / 8
    assert (found - exact).norm() < 0.02 * exact.norm()


@pytest.mark.parametrize(("peak", "massive"), [(3.0, False), (3.3, True)])
def test_a_gain_is_the_product_of_two_lengths_and_padding_has_none(peak, massive):
    lengths = torch.tensor([[1.0, 1, peak, 0, 0, 0, 0], [100, 100, 100, 100, 100, 100, 100]])
    gain = peak_gain(torch.cat([lengths, lengths], dim=1))
    assert (gain, gain > THRESHOLD) == (pytest.approx(peak**2), massive)
