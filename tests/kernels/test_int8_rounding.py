"""FP8 weights rounded again to int8, for chips that have no FP8."""

import pytest
import torch

from vllm_ext_ascend.weights.conversion import converted
from vllm_ext_ascend.weights.scheme import FP8, INT8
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
