"""Matmuls and lookups on the tensors of an `fp8_int4` checkpoint, for callers outside vLLM.

| Scheme | weight | scale |
|---|---|---|
| FP8 | uint8 (N, K): the bytes of float8_e4m3fn | BF16 (N, 1) |
| int4 | uint8 (N, K/2): two's complement, even column in the low nibble | BF16 (N, K/16) |
| int8 | int8 (N, K) | the dtype of the inputs (N, ceil(K/64)) |

They take only kernels that read these as they are. `kernels` has all of them, and any scheme.
The first call with a weight of a new shape checks its kernel, so it cannot be in a graph capture.
"""

import functools

import torch
from torch.nn import functional

from vllm_ext_ascend.kernels import dispatch, selection
from vllm_ext_ascend.kernels.ascend.chips import turn_jit_off
from vllm_ext_ascend.kernels.base import Matmul
from vllm_ext_ascend.weights.fp8_int4 import INT4
from vllm_ext_ascend.weights.scheme import FP8, Scheme
from vllm_ext_ascend.weights.weight import QuantizedWeight

__all__ = ["backend_for", "embedding", "linear"]

_INT8 = Scheme(8, 64)


def linear(
    x: torch.Tensor,
    weight: torch.Tensor,
    scale: torch.Tensor,
    bias: torch.Tensor | None = None,
    *,
    int4: bool,
) -> torch.Tensor:
    """Return `x @ W.T + bias` in the dtype of `x`. To `torch.compile` it is one operator."""
    return _operator(x, weight, scale, bias, int4)


def embedding(
    ids: torch.Tensor, weight: torch.Tensor, scale: torch.Tensor, dtype: torch.dtype
) -> torch.Tensor:
    """Return the rows of an FP8 table that `ids` name."""
    if (
        (weight.ndim, scale.shape) != (2, (weight.shape[0], 1))
        or (weight.dtype, scale.dtype) != (torch.uint8, torch.bfloat16)
        or ids.dtype not in (torch.int32, torch.int64)
        or not ids.device == weight.device == scale.device
    ):
        raise _refusal("FP8 embedding", ids=ids, weight=weight, scale=scale)
    return QuantizedWeight(FP8, weight, scale).lookup(ids, dtype)


class Backend:
    """A device's kernels. `problem` says why it has no tuned ones."""

    embedding = staticmethod(embedding)

    def __init__(self, device: torch.device) -> None:
        turn_jit_off(device)
        self.device = device
        self.problem = selection.tuned(device).problem

    def linear(
        self,
        x: torch.Tensor,
        weight: torch.Tensor,
        scale: torch.Tensor,
        bias: torch.Tensor | None,
        int4: bool,
    ) -> torch.Tensor:
        matrix = _matrix(x, weight, scale, bias, int4)
        if not matrix.rows:
            return x.new_empty((*x.shape[:-1], 0))
        if short := matrix.columns - x.shape[-1]:
            x = functional.pad(x, (0, short))
        kernel = selection.select(Matmul.of(matrix, x.dtype), self.device, repack=False)
        return dispatch.run(kernel, x, kernel.prepare(matrix), bias)


@functools.cache
def backend_for(device: torch.device) -> Backend:
    return Backend(device)


def _matrix(
    x: torch.Tensor,
    weight: torch.Tensor,
    scale: torch.Tensor,
    bias: torch.Tensor | None,
    int4: bool,
) -> QuantizedWeight:
    """Refuse operands that would make a kernel read outside them."""
    rows, columns = weight.shape[0], x.shape[-1]
    scheme = _INT8 if weight.dtype == torch.int8 else INT4 if int4 else FP8
    short = -columns % 64 if scheme is _INT8 else 0
    groups = (columns + short) / (scheme.group or columns or 1)
    dtypes = (torch.int8, x.dtype) if scheme is _INT8 else (torch.uint8, torch.bfloat16)
    if (
        (weight.shape, scale.shape) != ((rows, columns * scheme.bits / 8), (rows, groups))
        or (weight.dtype, scale.dtype) != dtypes
        or (bias is not None and (bias.shape != (rows,) or bias.device != x.device))
        or not x.device == weight.device == scale.device
        or not columns
    ):
        raise _refusal(f"{scheme} matmul", x=x, weight=weight, scale=scale, bias=bias)
    if not scale.is_contiguous():  # Copied under another name: the Ascend 310P has no BF16.
        scale = scale.view(torch.float16 if scale.itemsize == 2 else scale.dtype).contiguous()
    weight = functional.pad(weight, (0, short)) if short else weight
    return QuantizedWeight(scheme, weight.contiguous(), scale.view(dtypes[1]))


def _refusal(operation: str, **operands: torch.Tensor | None) -> ValueError:
    found = ", ".join(
        f"{name} {tuple(tensor.shape)} {tensor.dtype} on {tensor.device}"
        for name, tensor in operands.items()
        if tensor is not None
    )
    return ValueError(f"operands do not form an {operation}: {found}")


_operator = dispatch.define(
    "linear(Tensor x, Tensor weight, Tensor scale, Tensor? bias, bool int4)",
    lambda x, *others: backend_for(x.device).linear(x, *others),
    lambda x, weight, *_: (*x.shape[:-1], weight.shape[0]),
)
