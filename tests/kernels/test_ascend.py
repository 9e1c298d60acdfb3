"""Which template each weight reaches on the double, and matrices beyond the operators' limits."""

import pytest
import torch

from tests.kernels.cases import CPU, random_weight, using
from tests.ops.cases import assert_product
from tests.support import npu_double
from tests.support.memory import Allocations
from vllm_ext_ascend import kernels
from vllm_ext_ascend.errors import InputError
from vllm_ext_ascend.kernels import Matmul, ascend
from vllm_ext_ascend.kernels.ascend.expanded import Expanded
from vllm_ext_ascend.kernels.ascend.grouped import Grouped
from vllm_ext_ascend.kernels.ascend.paired import Paired
from vllm_ext_ascend.kernels.ascend.weight_quant import PerChannel, PerGroup
from vllm_ext_ascend.weights.scheme import FP8, INT8, W8A8, Inputs, Scheme

MAY_ROUND = Scheme(8, inputs=Inputs.INT8_IF_FASTER)
ROTATED = Scheme(8, inputs=Inputs.INT8, rotation=128)
W4A8 = Scheme(4, inputs=Inputs.INT8, rotation=64)


@pytest.mark.parametrize(
    ("chip", "scheme", "tokens", "templates"),
    [
        ("A2", Scheme(4, 128), 16, ["msd_group"]),
        ("A3", Scheme(4, 128, zero_points=True), 1, ["msd_group"]),
        ("A2", Scheme(4, 64), 8, ["msd_group"]),
        ("A2", Scheme(4, 128), 17, ["msd_group"] * 2),
        ("A3", Scheme(4, 128, zero_points=True), 32, ["msd_group"] * 2),
        ("A2", Scheme(4, 128), 33, ["custom"]),
        ("A2", Scheme(4, 64), 16, ["msd_group"] * 2),
        ("A2", Scheme(4, 64), 17, ["custom"]),
        ("A2", Scheme(4, 32), 5, ["custom"]),
        ("A2", Scheme(8, 128), 17, ["custom"]),
        ("A2", Scheme(4), 64, ["msd"]),
        ("A2", INT8, 64, ["msd"]),
        ("A2", INT8, 65, ["custom"]),
        ("A2", MAY_ROUND, 64, ["msd"]),
        ("A2", MAY_ROUND, 65, ["quant"]),
        ("A2", W8A8, 1, ["quant"]),
        ("A2", ROTATED, 1, ["rotate", "quant"]),
        ("A3", ROTATED, 300, ["rotate", "quant"]),
        ("950", ROTATED, 1, ["quant"]),
        ("A2", W4A8, 1, ["rotate", "grouped w4a8"]),
        ("A3", W4A8, 2100, ["rotate", "grouped w4a8 as int8"]),
        ("950", W4A8, 300, ["grouped w4a8 as int8"]),
        ("310P", W4A8, 1, []),
        ("A2", Scheme(4, 16), 300, ["grouped antiquant"]),
        ("A2", FP8, 1, []),
        ("950", Scheme(4, 16), 300, ["reg_base"] * 2),
        ("950", Scheme(4, 32), 300, ["reg_base"]),
        ("950", Scheme(4, 128), 17, ["reg_base"]),
        ("950", FP8, 300, ["adaptive_split"]),
        ("310P", Scheme(4, 128), 1, []),
        ("310P", Scheme(8, 128, zero_points=True), 1, ["custom"]),
    ],
    ids=str,
)
def test_each_weight_reaches_its_template(monkeypatch, chip, scheme, tokens, templates):
    monkeypatch.setattr(PerGroup, "least_weights_for_two_calls", 160 * 256)
    weight, _ = random_weight(scheme, 160, 256)
    matmul = Matmul.of(weight, torch.float16)
    with npu_double.installed(chip) as double, using(ascend.kernels(CPU)):
        kernel = kernels.select(matmul, CPU)
        operands = kernel.prepare(weight)
        double.templates.clear()
        kernels.matmul(kernel, torch.randn(tokens, 256).half(), operands)
    assert [name for name, _ in double.templates] == templates


@pytest.mark.parametrize(("rows", "calls"), [(159, 1), (160, 2), (65544, 4)])
def test_a_large_matrix_takes_its_tokens_in_two_calls(monkeypatch, rows, calls):
    monkeypatch.setattr(PerGroup, "least_weights_for_two_calls", 160 * 128)
    weight, dense = random_weight(Scheme(4, 64, zero_points=True), rows, 128)
    x, bias = torch.randn(11, 128).half(), torch.randn(rows).half()
    with npu_double.installed("A2") as double:
        kernel = PerGroup(Matmul.of(weight, x.dtype), CPU)
        operands = kernel.prepare(weight)
        with double.graph_rules():
            result = kernel.apply(x, operands, bias)
    assert_product(result, x, dense, bias)
    assert len(double.calls) == calls


@pytest.mark.parametrize(
    ("kind", "scheme"),
    [
        (PerChannel, Scheme(4)),
        (PerChannel, INT8),
        (PerGroup, Scheme(4, 32, zero_points=True)),
        (Grouped, Scheme(4, 16)),
        (Paired, Scheme(4, 16)),
    ],
    ids=str,
)
def test_every_block_of_a_tall_matrix_is_read_from_its_own_place(kind, scheme):
    weight, dense = random_weight(scheme, 65544, 64)
    x, bias = torch.randn(2, 64).half(), torch.randn(65544).half()
    with npu_double.installed("A2") as double:
        kernel = kind(Matmul.of(weight, x.dtype), CPU)
        assert_product(kernel.apply(x, kernel.prepare(weight), bias), x, dense, bias)
    assert len(double.calls) == (4 if kind is Paired else 2)


def test_a_matrix_too_wide_for_the_operators_is_expanded_in_blocks(monkeypatch):
    monkeypatch.setattr(Expanded, "most_weights", 64 * 65536)
    weight, dense = random_weight(Scheme(4, 128), 72, 65536)
    x = torch.randn(1, 65536).half()
    with npu_double.installed("A2"), using(ascend.kernels(CPU)):
        kernel = kernels.select(Matmul.of(weight, x.dtype), CPU)
    assert (kernel.name, len(kernel.blocks)) == ("expanded", 2)
    assert_product(kernel.apply(x, kernel.prepare(weight), None), x, dense, None)


@pytest.mark.parametrize(
    ("chip", "rows", "columns"), [("A2", 9, 27648), ("950", 9, 18944), ("A2", 65544, 128)]
)
def test_w4a8_beyond_its_operators_limits(chip, rows, columns):
    weight, dense = random_weight(W4A8, rows, columns)
    x, bias = torch.randn(3, columns).half(), torch.randn(rows).half()
    with npu_double.installed(chip) as double, using(ascend.kernels(CPU)):
        kernel = kernels.select(Matmul.of(weight, x.dtype), CPU)
        operands = kernel.prepare(weight)
        with double.graph_rules():
            result = kernel.apply(x, operands, bias)
    assert kernel.name.endswith("w4a8")
    assert_product(result, x, dense, bias, 0.05)


def test_w4a8_experts_take_running_sums_too():
    weight, dense = random_weight(W4A8, 3, 64, 128)
    x = torch.randn(5, 128).half()
    with npu_double.installed("A2") as double, using(ascend.kernels(CPU)):
        kernel = kernels.select(Matmul.of(weight, x.dtype), CPU, experts=True)
        operands, ends = kernel.prepare_experts(weight), torch.tensor([1, 2, 5])
        with double.graph_rules():
            result = kernel.apply_sorted(x, operands, ends, counted=False)
    assert_product(result[2:], x[2:], dense[2], None, 0.05)


def test_a_broken_operator_leaves_the_next_tuned_kernel():
    def broken(*_, **__):
        raise RuntimeError("error 561000")

    weight, _ = random_weight(Scheme(4, 16), 64, 64)
    with npu_double.installed("A2") as double, using(ascend.kernels(CPU)):
        double.npu_grouped_matmul = broken
        assert kernels.select(Matmul.of(weight, torch.float16), CPU).name == "paired"


def rotated_kernel(columns=256, experts=False):
    matmul = Matmul(ROTATED, 64, columns, torch.bfloat16, torch.bfloat16)
    return kernels.select(matmul, CPU, experts=experts).name


def test_a_plain_matmul_rotates_where_the_fused_operator_cannot():
    with npu_double.installed("A2") as double, using(ascend.kernels(CPU)):
        assert rotated_kernel(16000) == "rotate-quant"
        assert rotated_kernel(16128) == "matmul + quant"
        double.npu_rotate_quant = None  # As in an older CANN.
        assert rotated_kernel() == "matmul + quant"
        assert rotated_kernel(experts=True) == "matmul + grouped quant"


def test_a_fault_on_the_chip_stops_start_up_with_a_way_out(monkeypatch):
    with npu_double.installed("A2") as double, using(ascend.kernels(CPU)):
        double.faulty = {"npu_rotate_quant"}
        with pytest.raises(InputError, match=r"faulted in the task queue.* unusable") as caught:
            rotated_kernel()
        variable, value = str(caught.value).rpartition(" with ")[2].split("=")
        monkeypatch.setenv(variable, value.strip("'"))
        double.fault = None  # A new process.
        assert rotated_kernel() == "matmul + quant"


@pytest.mark.parametrize("scheme", [Scheme(4, 64, zero_points=True), Scheme(8, 32)], ids=str)
def test_experts_are_served_by_a_chip_that_ignores_offsets_for_groups(scheme):
    weight, dense = random_weight(scheme, 2, 64, 256)
    x, ids = torch.randn(3, 256).half(), torch.ones(3, 1).long()
    with npu_double.installed("A2") as double, using(ascend.kernels(CPU)):
        documented = double.npu_grouped_matmul

        def ignoring(*tensors, antiquant_offset=None, **options):
            zeros = antiquant_offset and [torch.zeros_like(antiquant_offset[0])]
            return documented(*tensors, antiquant_offset=zeros, **options)

        double.npu_grouped_matmul = ignoring
        kernel = kernels.select(Matmul.of(weight, x.dtype), CPU, experts=True)
        result = kernel.apply_experts(x, ids, kernel.prepare_experts(weight))
    assert kernel.name == "grouped apart"
    assert_product(result[:, 0], x, dense[1], None, kernel.slack)


@pytest.mark.parametrize("scheme", [Scheme(4, 16), ROTATED, W4A8], ids=str)
def test_a_reload_after_level_2_sleep_restores_what_layers_share(scheme):
    weight, dense = random_weight(scheme, 64, 256)
    x = torch.randn(2, 256).half()
    with npu_double.installed("A2"), using(ascend.kernels(CPU)):
        with Allocations() as pool:
            kernel = kernels.select(Matmul.of(weight, x.dtype), CPU)
            operands = kernel.prepare(weight)
        pool.discard()
        with torch.inference_mode():
            for held, reloaded in zip(operands, kernel.prepare(weight), strict=True):
                held.copy_(reloaded)
        assert_product(kernel.apply(x, operands, None), x, dense, None, 0.05)


def test_an_unknown_chip_is_named(monkeypatch):
    monkeypatch.setitem(npu_double.SOC_VERSIONS, "910A", 101)
    with npu_double.installed("910A"), pytest.raises(RuntimeError, match="SoC version 101"):
        ascend.kernels(CPU)
