"""Layers whose inputs can be massive keep them in 16 bits, on every rank and after a reload."""

import re

import pytest
import torch

from tests.ascend.checks import NO_HOOK
from tests.ascend.test_vendor_int8 import RANKS, weights
from tests.layers.test_floats import ROUNDED
from tests.layers.test_layouts import decode_after_reload
from tests.support import float_layouts, layouts, models, oracle
from tests.support.decoding import assert_decodes_like, decode
from tests.support.engine import run_engine
from vllm_ext_ascend.weights.massive import THRESHOLD, peak_gain

LINEAR, EXPERTS = "model.layers.0.mlp.down_proj", "model.layers.1.mlp.experts"


def with_massive_inputs(folder, seed=0, gain=32):
    """The last channel of the dense MLP and of the last expert, which a second rank holds.

    Each is 1,024 times its size, and its column is zero, so the model is an ordinary one.
    """

    def plant(tensors):
        for mlp in ("model.layers.0.mlp", "model.layers.1.mlp.experts.3"):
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


def test_a_quantized_checkpoint(tmp_path, capsys):
    dense = with_massive_inputs(tmp_path / "dense")
    folder = float_layouts.save(dense, tmp_path / "model", "ct-channel")
    decoded = run_engine(decode, folder, on="A2")
    assert named(capsys.readouterr().out) == [{LINEAR, EXPERTS}]
    assert_decodes_like(decoded, oracle.transformers_model(layouts.decoded(folder)), ROUNDED)


def test_a_reload_chooses_again(tiny, tmp_path, capsys):
    folders = tiny("deepseek_v3"), with_massive_inputs(tmp_path, seed=1)
    decoded = run_engine(decode_after_reload, *folders, on="A2", **weights("int8"))
    assert named(capsys.readouterr().out) == [{LINEAR, EXPERTS}]
    assert_decodes_like(decoded, oracle.transformers_model(folders[1]), ROUNDED)


@pytest.mark.parametrize(("peak", "massive"), [(3.0, False), (3.3, True)])
def test_a_gain_is_the_product_of_two_lengths_and_padding_has_none(peak, massive):
    lengths = torch.tensor([[1.0, 1, peak, 0, 0, 0, 0], [100, 100, 100, 100, 100, 100, 100]])
    gain = peak_gain(torch.cat([lengths, lengths], dim=1))
    assert (gain, gain > THRESHOLD) == (pytest.approx(peak**2), massive)
