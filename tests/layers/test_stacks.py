"""Experts in stacks of block FP8, against Transformers on the decoded weights."""

import pytest
import torch

from tests.ascend.checks import case
from tests.families.published import qwen3_vl
from tests.layers.test_floats import EXACT, ROUNDED
from tests.layers.test_int8_setting import EXPERT_RANKS
from tests.support import layouts, oracle
from tests.support.decoding import assert_decodes_like, decode
from tests.support.engine import run_engine
from vllm_ext_ascend.errors import InputError
from vllm_ext_ascend.files.shards import Header
from vllm_ext_ascend.weights.stacks import Stacks

EXPERTS = "model.layers.0.mlp.experts"


@pytest.mark.parametrize(
    ("on", "options"), [case("cpu", quantization="ext_ascend"), case("A2", **EXPERT_RANKS)]
)
def test_qwen3_vl(tmp_path, capsys, on, options):
    qwen3_vl.save(folder := tmp_path / "model")
    decoded = run_engine(decode, folder, on=on, language_model_only=True, **options)
    twin = oracle.transformers_model(layouts.decoded(folder))
    assert_decodes_like(decoded, twin, EXACT if on == "cpu" else ROUNDED)
    assert "experts.w13: FP8 g32" in capsys.readouterr().out


def stacked(up, down, scales=None):
    shapes = {"gate_up_proj": up, "down_proj": down}
    headers = {f"{EXPERTS}.{leaf}": Header("F8_E4M3", shape) for leaf, shape in shapes.items()}
    return headers | (
        {f"{EXPERTS}.gate_up_proj_scale_inv": Header("F32", scales)} if scales else {}
    )


def test_stacks_that_are_not_transposed():
    stacks, stack = Stacks(stacked((2, 4, 4), (2, 4, 2))), torch.arange(32).view(2, 4, 4)
    views = dict(stacks.split(f"{EXPERTS}.gate_up_proj", stack))
    assert views[f"{EXPERTS}.1.up_proj.weight"].equal(stack[1, 2:])
    assert stacks.headers[f"{EXPERTS}.1.down_proj.weight"].shape == (4, 2)


@pytest.mark.parametrize(
    ("headers", "message"),
    [
        (stacked((2, 6, 4), (2, 4, 2)), "do not fit"),
        (stacked((2, 4, 4), (2, 4, 2), scales=(2, 1, 1)), "no stack of whole blocks"),
    ],
)
def test_stacks_that_cannot_be_split(headers, message):
    with pytest.raises(InputError, match=message):
        Stacks(headers)
