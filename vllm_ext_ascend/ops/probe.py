"""Try a route on its device, on a small input that holds every code, against the host."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import torch

from vllm_ext_ascend.constants import GROUP_SIZE
from vllm_ext_ascend.ops.formats import INT8_GROUP, Form
from vllm_ext_ascend.ops.reference import DECODERS, decode_fp8
from vllm_ext_ascend.ops.routes import Route

# No multiples of a tile, and long enough for a kernel to split its sum.
_ROWS, _COLUMNS = 80, 544


class Outcome(NamedTuple):
    """`error` is the largest one of any output, relative to the size of that output's terms."""

    error: float | None
    problem: str | None


def check(route: Route, device: torch.device, dtype: torch.dtype) -> Outcome:
    try:
        with torch.no_grad(), torch.device("cpu"):
            error = _largest_error(route, device, dtype)
    except Exception as cause:  # Compilers and vendor libraries raise all kinds.
        return Outcome(None, describe(cause))
    # Rounding the weights and the result to the dtype, and summing in float32.
    limit = 2 * torch.finfo(dtype).eps + 1e-5
    if not math.isfinite(error):
        return Outcome(None, "its result is not finite")
    if error <= limit:
        return Outcome(error, None)
    return Outcome(error, f"its error is {error:.2g}, and rounding explains at most {limit:.2g}")


def describe(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())}"


def _largest_error(route: Route, device: torch.device, dtype: torch.dtype) -> float:
    # Its own generator, so that a seeded program gives the same results with and without a check.
    generator = torch.Generator().manual_seed(0)
    normal = functools.partial(torch.randn, generator=generator, dtype=torch.float32)
    weight, scale = _matrix(route.form, dtype, normal)
    matrix = DECODERS.get(route.form, decode_fp8)(weight, scale).double()
    if route.form is Form.TABLE:
        ids = torch.randperm(_ROWS, generator=generator)
        result = route.run(ids.to(device), weight.to(device), scale.to(device), dtype)
        expected, size = matrix[ids], matrix[ids].abs().amax(1, keepdim=True)
    else:
        x = normal(route.tokens.start + 2, _COLUMNS).to(dtype)
        bias = (normal(_ROWS) * matrix.norm(dim=1)).to(dtype)
        result = route.run(*(operand.to(device) for operand in (x, weight, scale, bias)))
        expected = x.double() @ matrix.T + bias.double()
        size = (x.double().square() @ matrix.square().T).sqrt() + bias.abs() + expected.abs()
    return float(((result.cpu().double() - expected).abs() / size).max())


def _matrix(
    form: Form, dtype: torch.dtype, normal: Callable[..., torch.Tensor]
) -> tuple[torch.Tensor, torch.Tensor]:
    group = {Form.INT4: GROUP_SIZE, Form.INT8: INT8_GROUP}.get(form, _COLUMNS)
    noise = normal(_ROWS, -(-_COLUMNS // group))
    scale = (noise + noise.sign()) / 32
    codes = (normal(_ROWS, _COLUMNS) * 2**16).long().to(torch.uint8)
    if form is Form.INT4:
        return codes[:, ::2].contiguous(), scale.bfloat16()
    if form is Form.INT8:
        return codes.view(torch.int8).T.contiguous().T, scale.to(dtype).T.contiguous().T
    # One exponent a row, so that large codes cannot hide small ones that were flushed to zero.
    codes = codes & 0x87 | (torch.arange(_ROWS) % 16 * 8).to(torch.uint8)[:, None]
    return torch.where(codes & 0x7F == 0x7F, 0, codes), scale.bfloat16()
