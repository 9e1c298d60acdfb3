"""Which loader a checkpoint gets when no flag names one."""

import json

import pytest

from tests.layers.test_experts import EXPERTS
from tests.layers.test_layouts import CT
from tests.support import float_layouts, layouts, models
from tests.support.engine import in_process
from tests.support.layouts import LINEARS, Spec
from vllm_ext_ascend.layers.device import this_device

OURS, W8A8 = "ext_ascend", Spec(8, None, w8a8=True)
ROUNDS_INPUTS = {"hf_overrides": {"ext_ascend": {"activations": "int8"}}}
W8A8_ON_A_CPU = CT if this_device("cpu").int8_experts else OURS
# Each checkpoint and its options, then its loader on a CPU, an A2 and a 310P. All have experts.
CASES = [
    ("awq", Spec(symmetric=False), {}, OURS, OURS, OURS),
    ("awq", Spec(symmetric=False), {"quantization": "awq"}, "awq", OURS, OURS),
    ("gptq", Spec(), {}, OURS, OURS, OURS),
    (CT, Spec(), {}, OURS, OURS, OURS),
    (CT, Spec(), ROUNDS_INPUTS, OURS, OURS, OURS),
    (CT, Spec(8, None), {}, OURS, OURS, OURS),
    (CT, Spec(8, None), {"quantization": CT}, CT, OURS, OURS),
    (CT, W8A8, {}, W8A8_ON_A_CPU, CT, OURS),
    (CT, W8A8, {"quantization": OURS}, OURS, OURS, OURS),
    (CT, {EXPERTS: Spec(4, 32)}, {}, OURS, CT, OURS),
    (CT, {EXPERTS: Spec(4, 32), LINEARS: W8A8}, {}, OURS, CT, OURS),
    (CT, {EXPERTS: Spec(4, 64)}, {}, OURS, OURS, OURS),
    (CT, {EXPERTS: Spec(4, 32, symmetric=False)}, {}, OURS, OURS, OURS),
]


def loaders(cases):
    from vllm.engine.arg_utils import EngineArgs

    made = (EngineArgs(str(folder), dtype="float16", **options) for folder, options in cases)
    return [arguments.create_model_config().quantization for arguments in made]


@pytest.fixture(scope="module")
def cases(tiny, tmp_path_factory):
    return [
        (layouts.save(tiny("deepseek_v3"), tmp_path_factory.mktemp("c") / "m", *case[:2]), case[2])
        for case in CASES
    ]


@pytest.mark.parametrize(("column", "on"), [(3, "cpu"), (4, "A2"), (5, "310P")])
def test_only_what_stock_cannot_load_is_claimed(cases, column, on):
    assert in_process(loaders, cases, on=on) == [case[column] for case in CASES]


# Each layout and its block, then its loader on a 950.
FLOATS = [
    ("fp8-block", (64, 64), "fp8"),
    ("fp8-block", (128, 128), OURS),  # The first of two fused projections has a partial block.
    ("fp8-tensor", (64, 64), OURS),
    ("ct-block", (64, 64), OURS),
    ("ct-channel", (64, 64), CT),
    ("ct-tensor", (64, 64), OURS),
    ("ct-nvfp4", (64, 64), OURS),
    ("ct-mxfp4", (64, 64), CT),
    ("modelopt", (64, 64), OURS),
]


@pytest.fixture(scope="module")
def floats(tiny, tmp_path_factory):
    dense, new = tiny("deepseek_v3"), tmp_path_factory.mktemp
    return [(float_layouts.save(dense, new("f") / "m", k, block=b), {}) for k, b, _ in FLOATS]


@pytest.mark.parametrize("on", ["A2", "310P", "950", "cpu"])
def test_floating_point_checkpoints_are_claimed_where_stock_cannot_serve_them(floats, on):
    found = in_process(loaders, floats, on=on)
    if on == "950":
        assert found == [loader for *_, loader in FLOATS]
    elif on == "cpu":  # Stock has no kernel at all for blocks of 64 and for NVFP4.
        assert found == [OURS, "fp8", "fp8", OURS, CT, CT, OURS, CT, OURS]
    else:
        assert set(found) == {OURS}


def test_w8a8_is_claimed_if_vllm_ascend_would_refuse_it_or_answer_wrongly(tiny, tmp_path):
    cases = []
    for name in ("asymmetric", "rotated"):
        folder = layouts.save(tiny("llama"), tmp_path / name, CT, W8A8)
        config = json.loads((folder / "config.json").read_text())["quantization_config"]
        config["config_groups"]["group_0"]["input_activations"]["symmetric"] = name != "asymmetric"
        config["transform_config"] = {"config_groups": {"v": {}}} if name == "rotated" else {}
        models.edit_config(folder, quantization_config=config)
        cases.append((folder, {}))
    assert in_process(loaders, cases, on="A2") == [OURS, OURS]
