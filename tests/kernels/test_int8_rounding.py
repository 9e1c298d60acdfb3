"""Weights rounded to int8 as they load."""

from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.kernels.cases import CPU, SCHEMES, random_weight, rotation, using
from tests.support import npu_double
from vllm_ext_ascend import kernels
from vllm_ext_ascend.kernels import Matmul, ascend
from vllm_ext_ascend.weights.conversion import converted
from vllm_ext_ascend.weights.scheme import FP8, INT8, W8A8, Scheme, rotated, rotated_for_ascend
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


def test_signs_keep_a_constant_offset_from_gathering():
    torch.manual_seed(0)
    dense, x = torch.randn(256, 1024), (torch.randn(8, 1024) + 3).relu().bfloat16()
    ours, errors = rotated_for_ascend(W8A8, 1024), []
    with npu_double.installed("A2"), using(ascend.kernels(CPU)):
        for scheme in (replace(ours, signs=0), ours):
            held = converted(dense, scheme, x.dtype)
            kernel, exact = kernels.select(Matmul.of(held, x.dtype), CPU), x.float() @ dense.T
            errors.append(
                (kernel.apply(x, kernel.prepare(held), None) - exact).norm() / exact.norm()
            )
    assert ours.rotation == 256
    assert errors[1] < 0.015 < 0.03 < errors[0]


class Count(TorchDispatchMode):
    operators = 0

    def __torch_dispatch__(self, function, _, args=(), kwargs=None):
        self.operators += not function.is_view
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("stored", ["dense", "block FP8"])
def test_a_device_converts_a_million_weights_in_a_few_operators(stored):
    """One expert's matrix of Qwen3-30B-A3B as it arrives dense, or a rank's stack of them."""
    source = torch.empty(768, 2048, dtype=torch.bfloat16, device="meta")
    if stored != "dense":
        codes = torch.empty(32, 1536, 2048, dtype=torch.uint8, device="meta")
        source = QuantizedWeight(
            Scheme(8, 128, floating=True), codes, source.new_empty(32, 1536, 16)
        )
    with Count() as count:
        held = converted(source, rotated_for_ascend(W8A8, 2048), torch.bfloat16)
    assert count.operators <= 6.2 * held.codes.numel() / 2**19
