"""Weights rounded to int8 as they load."""

import pytest
import torch

from tests.kernels.cases import CPU, SCHEMES, random_weight, rotation, using
from tests.support import npu_double
from vllm_ext_ascend import kernels
from vllm_ext_ascend.kernels import Matmul, ascend
from vllm_ext_ascend.weights.conversion import converted
from vllm_ext_ascend.weights.scheme import FP8, INT8, W8A8, Scheme, rotated
from vllm_ext_ascend.weights.weight import QuantizedWeight


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_no_row_loses_more_than_by_its_largest_value_alone(dtype):
    values = torch.randn(64, 960, generator=torch.Generator().manual_seed(0))
    values *= 448 / values.abs().amax(1, keepdim=True)
    values[32:] *= torch.linspace(0, 1, 32)[:, None]  # As under one scale for a whole matrix.
    codes, scales = values.to(torch.float8_e4m3fn), torch.full((64, 1), 3e-4).bfloat16()
    exact = codes.float() * scales.float()
    rounded = converted(QuantizedWeight(FP8, codes.view(torch.uint8), scales), INT8, dtype)
    error = (rounded.codes * rounded.scales.float() - exact).square().sum(1)
    step = (
        (exact.abs().amax(1, keepdim=True) / 127).clamp(torch.finfo(dtype).tiny).to(dtype).float()
    )
    plain = ((exact / step).round().clamp(-127, 127) * step - exact).square().sum(1)
    assert (error <= plain).all()
    assert error[:32].sum() < 0.4 * plain[:32].sum()


# Only for a power of four is the rotation its own inverse.
@pytest.mark.parametrize("block", [128, 256])
@pytest.mark.parametrize("scheme", [*SCHEMES, None], ids=str)
def test_a_rotated_weight_stands_for_the_same_matrix(scheme, block):
    weight, dense = random_weight(scheme or FP8, 2, 24, 768)
    held = converted(
        weight if scheme else dense.float(), rotated(W8A8, 4 * block, 768), torch.bfloat16
    )
    assert held.scheme.rotation == block
    expected = (dense.unflatten(-1, (-1, block)) @ rotation(block).inverse()).flatten(-2)
    assert (held.codes - expected / held.scales).abs().max() < 0.501
    assert held.codes.abs().amax(-1).min() >= 126


@pytest.mark.parametrize("chip", ["A2", "310P"])
@pytest.mark.parametrize("scheme", [*SCHEMES, None], ids=str)
def test_converting_stays_on_the_ai_cores(chip, scheme):
    weight, dense = random_weight(scheme or FP8, 32, 256, dtype=torch.float16)
    source, target = weight if scheme else dense.half(), rotated(W8A8, 32, 256)
    expected = converted(source, target, torch.float16)
    with npu_double.installed(chip) as double, double.graph_rules():
        held = converted(source, target, torch.float16)
    assert torch.equal(held.codes, expected.codes)


@pytest.mark.parametrize(
    ("rows", "columns", "block"),
    [(6144, 4096, 1024), (2048, 8192, 512), (64, 2048, 128), (1728, 576, 64), (4096, 3696, 16)],
)
def test_the_block_divides_the_shard_and_is_narrow_for_few_rows(rows, columns, block):
    assert rotated(W8A8, rows, columns).rotation == block


def test_columns_that_no_block_divides_keep_exact_inputs():
    assert rotated(W8A8, 128, 200) == Scheme(8)


def test_rotating_saves_the_small_inputs_from_a_huge_one():
    torch.manual_seed(0)
    dense, x = torch.randn(1024, 1024), torch.randn(8, 1024).bfloat16()
    dense[:, 5], x[:, 5] = 0, 300
    errors = []
    with npu_double.installed("A2"), using(ascend.kernels(CPU)):
        for scheme in (W8A8, rotated(W8A8, *dense.shape)):
            held = converted(dense, scheme, x.dtype)
            kernel = kernels.select(Matmul.of(held, x.dtype), CPU)
            errors.append(
                (kernel.apply(x, kernel.prepare(held), None) - x.float() @ dense.T).norm()
            )
    assert errors[1] < errors[0] / 5
