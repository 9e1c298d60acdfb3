"""Random operands, and the right answers for them."""

import pytest
import torch

from tests.support.oracle import decode

KINDS = pytest.mark.parametrize("int4", [True, False], ids=["int4", "fp8"])


def random_case(tokens, rows, columns, int4, dtype, seed=0):
    torch.manual_seed(seed)
    if int4:
        weight = torch.randint(256, (rows, columns // 2), dtype=torch.uint8)
    else:
        weight = (8 * torch.randn(rows, columns)).to(torch.float8_e4m3fn).view(torch.uint8)
    scale = (torch.randn(rows, columns // 16 if int4 else 1) / 16).bfloat16()
    return torch.randn(tokens, columns).to(dtype), weight, scale, torch.randn(rows).to(dtype)


def dense(weight, scale, int4):
    return decode(weight if int4 else weight.view(torch.float8_e4m3fn), scale)


def assert_product(result, x, matrix, bias, slack=0):
    offset = torch.zeros(()) if bias is None else bias.double()
    expected = x.double() @ matrix.T + offset
    assert (result.dtype, result.shape) == (x.dtype, expected.shape)
    # Rounding the weights and the result to the dtype, and summing in float32.
    spread = (x.double().square() @ matrix.square().T).sqrt() + expected.abs()
    spread = spread.clamp(min=torch.finfo(x.dtype).tiny)  # Subnormal results have a fixed step.
    assert (
        (result - expected).abs() <= (2 * torch.finfo(x.dtype).eps + 1e-5 + slack) * spread
    ).all()
