"""Which loader a checkpoint gets when no flag names one."""

import pytest

from tests.layers.test_experts import EXPERTS
from tests.layers.test_layouts import CT
from tests.support import layouts
from tests.support.engine import in_process
from tests.support.layouts import LINEARS, Spec

OURS, W8A8 = "ext_ascend", Spec(8, None, w8a8=True)
ROUNDS_INPUTS = {"hf_overrides": {"ext_ascend": {"activations": "int8"}}}
# Each checkpoint and its options, then its loader on a CPU, an A2 and a 310P.
CASES = [
    ("awq", Spec(symmetric=False), {}, "awq", OURS, OURS),
    ("awq", Spec(symmetric=False), {"quantization": "awq"}, "awq", OURS, OURS),
    ("gptq", Spec(), {}, "auto_gptq", OURS, OURS),
    (CT, Spec(), {}, CT, OURS, OURS),
    (CT, Spec(), ROUNDS_INPUTS, OURS, OURS, OURS),
    (CT, Spec(8, None), {}, CT, OURS, OURS),
    (CT, W8A8, {}, CT, CT, OURS),
    (CT, W8A8, {"quantization": OURS}, OURS, OURS, OURS),
    (CT, {EXPERTS: Spec(4, 32)}, {}, CT, CT, OURS),
    (CT, {EXPERTS: Spec(4, 32), LINEARS: W8A8}, {}, CT, CT, OURS),
    (CT, {EXPERTS: Spec(4, 64)}, {}, CT, OURS, OURS),
    (CT, {EXPERTS: Spec(4, 32, symmetric=False)}, {}, CT, OURS, OURS),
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
