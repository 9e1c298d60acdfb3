"""The choice of routes, and their check at load."""

import dataclasses
import logging

import pytest
import torch

from tests.ops.cases import KINDS, assert_product, dense, random_case
from tests.support import npu_double
from vllm_ext_ascend.logs import logger
from vllm_ext_ascend.ops import backend_for, npu
from vllm_ext_ascend.ops.backends import Backend
from vllm_ext_ascend.ops.formats import Form
from vllm_ext_ascend.ops.routes import PORTABLE

CPU = torch.device("cpu")


@pytest.fixture
def warnings(monkeypatch, caplog):
    monkeypatch.setattr(logger, "handlers", [caplog.handler])
    monkeypatch.setattr(logger, "propagate", False)
    return lambda: [r.getMessage() for r in caplog.records if r.levelno == logging.WARNING]


def test_the_cpu_gets_the_tuned_routes():
    assert backend_for(CPU).route(Form.INT4, 1, 64, 64, torch.bfloat16).name == "fused"


def test_a_missing_compiler_is_reported(monkeypatch, warnings):
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert not backend_for.__wrapped__(CPU).routes
    (warning,) = warnings()
    assert "cannot run no-such-compiler; install g++" in warning


def crash(run, *operands):
    raise RuntimeError("ACL error\n561000")


def swap_nibbles(run, x, weight, *rest):
    return run(x, weight * 16 + weight // 16, *rest)


def flush_subnormals(run, x, weight, *rest):
    return run(x, torch.where(weight % 128 < 8, 0, weight), *rest)


def drop_bias(run, x, weight, scale, bias):
    return run(x, weight, scale, None)


def give_nan(run, *operands):
    return run(*operands).index_fill_(1, torch.tensor(79), torch.nan)


@pytest.mark.parametrize(
    ("form", "fault", "cause"),
    [
        (Form.INT4, crash, "RuntimeError: ACL error 561000"),
        (Form.INT4, swap_nibbles, "its error is"),
        (Form.INT4, drop_bias, "its error is"),
        (Form.FP8, flush_subnormals, "its error is"),
        (Form.FP8, give_nan, "not finite"),
    ],
)
def test_a_faulty_route_is_tried_once_reported_and_replaced(warnings, form, fault, cause):
    tries = []

    def run(*operands):
        tries.append(fault)
        return fault(PORTABLE[form].run, *operands)

    backend = Backend(CPU, [dataclasses.replace(PORTABLE[form], name="faulty", run=run)])
    int4 = form is Form.INT4
    x, weight, scale, bias = random_case(2, 8, 64, int4, torch.bfloat16)
    for _ in range(2):
        result = backend.linear(x, weight, scale, bias, int4)
        assert_product(result, x, dense(weight, scale, int4), bias)
    (warning,) = warnings()
    assert f"{form.value} faulty route failed" in warning
    assert cause in warning
    assert tries == [fault]


def test_the_check_leaves_the_random_state_alone():
    before = torch.get_rng_state()
    assert Backend(CPU, list(PORTABLE.values())).check(torch.float32)
    assert torch.equal(torch.get_rng_state(), before)


FUSED, ANTI_QUANT = "npu_weight_quant_batchmatmul", "npu_anti_quant"


def run_on_double(chip, tokens, rows, columns, int4):
    x, weight, scale, bias = random_case(tokens, rows, columns, int4, torch.float16)
    with npu_double.installed(chip) as double:
        backend = Backend(CPU, npu.routes(CPU))
        backend.check(x.dtype)
        double.calls.clear()
        result = backend.linear(x, weight, scale, bias, int4)
    assert_product(result, x, dense(weight, scale, int4), bias)
    return double.calls


@pytest.mark.parametrize(
    ("chip", "int4", "few", "many"),
    [
        ("A2", True, [FUSED, FUSED], [ANTI_QUANT]),
        ("A3", True, [FUSED, FUSED], [ANTI_QUANT]),
        ("950", True, [FUSED, FUSED], []),
        ("310P", True, [], []),
        ("A2", False, [], []),
        ("950", False, [FUSED], [FUSED]),
    ],
)
def test_each_chip_uses_the_vendors_operators(chip, int4, few, many):
    assert run_on_double(chip, 256, 16, 64, int4) == few
    assert run_on_double(chip, 257, 16, 64, int4) == many


def test_matrices_beyond_the_fused_products_limits():
    assert run_on_double("A2", 1, 65544, 64, True) == 4 * [FUSED]
    assert run_on_double("A2", 1, 8, 65536, True) == [ANTI_QUANT]


@KINDS
def test_a_large_matrix_is_expanded_in_blocks(int4):
    form, rows = Form.INT4 if int4 else Form.FP8, []

    def run(x, weight, *rest):
        rows.append(len(weight))
        return PORTABLE[form].run(x, weight, *rest)

    route = dataclasses.replace(PORTABLE[form], run=run, most_weights=150 * 32)
    x, weight, scale, bias = random_case(3, 300, 32, int4, torch.float32)
    assert_product(route.multiply(x, weight, scale, bias), x, dense(weight, scale, int4), bias)
    assert rows == [128, 128, 44]


def test_an_unknown_chip_is_named(monkeypatch):
    monkeypatch.setitem(npu_double.SOC_VERSIONS, "910A", 101)
    with npu_double.installed("910A"), pytest.raises(RuntimeError, match="SoC version 101"):
        npu.routes(CPU)
