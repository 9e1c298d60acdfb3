"""Call a kernel on any inputs. To `torch.compile` the call is one opaque operator."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from vllm_ext_ascend.kernels.base import Kernel, Operands
from vllm_ext_ascend.kernels.selection import SELECTED


def matmul(
    kernel: Kernel, x: torch.Tensor, operands: Operands, bias: torch.Tensor | None = None
) -> torch.Tensor:
    """Return `x @ W.T + bias`, for the operands that a selected kernel made of W."""
    if not torch.compiler.is_compiling():
        return run(kernel, x, operands, bias)
    taken = kernel.matmul
    if kernel.has_operator and (x.dtype, x.shape[-1]) == (taken.dtype, taken.columns):
        return kernel.call_operator(x, operands, bias).view(*x.shape[:-1], taken.rows)
    return _operator(x, list(operands), bias, kernel.key, taken.rows)


def matmul_experts(
    kernel: Kernel, x: torch.Tensor, ids: torch.Tensor, stacked: Operands
) -> torch.Tensor:
    """Return `kernel.apply_experts`. On a CPU, vLLM traces through its layers of experts."""
    if torch.compiler.is_compiling():
        return _experts_operator(x, ids, list(stacked), kernel.key, kernel.matmul.rows)
    return kernel.apply_experts(x, ids, stacked)


def run(
    kernel: Kernel, x: torch.Tensor, operands: Operands, bias: torch.Tensor | None
) -> torch.Tensor:
    shape, taken = x.shape, kernel.matmul
    if x.dtype != taken.dtype or shape[-1] != taken.columns:
        raise ValueError(f"inputs of {x.dtype} {tuple(shape)} do not fit {taken}")
    if not x.numel():
        return x.new_empty((*shape[:-1], taken.rows))
    if bias is not None:
        bias = bias.to(x.dtype).contiguous()
    if len(shape) == 2:
        return kernel.apply(x.contiguous(), operands, bias)
    out = kernel.apply(x.reshape(-1, shape[-1]).contiguous(), operands, bias)
    return out.view(*shape[:-1], taken.rows)


# The low-level interface, because `torch.library.custom_op` costs several times more a call.
_LIBRARY = torch.library.Library("ext_ascend", "FRAGMENT")


def define(schema: str, call: Callable[..., Any], shape: Callable[..., Sequence[int]]) -> Any:
    """Return a new operator. Its result has that `shape`, and is otherwise like its first input."""
    name = _LIBRARY.define(f"{schema} -> Tensor")
    _LIBRARY.impl(name, call, "CompositeExplicitAutograd")
    torch.library.register_fake(
        f"ext_ascend::{name}", lambda x, *others: x.new_empty(shape(x, *others)), lib=_LIBRARY
    )
    return getattr(torch.ops.ext_ascend, name).default


_operator = define(
    "matmul(Tensor x, Tensor[] operands, Tensor? bias, str kernel, int rows)",
    lambda x, operands, bias, kernel, rows: run(SELECTED[kernel], x, operands, bias),
    lambda x, operands, bias, kernel, rows: (*x.shape[:-1], rows),
)
_experts_operator = define(
    "experts(Tensor x, Tensor ids, Tensor[] stacked, str kernel, int rows)",
    lambda x, ids, stacked, kernel, rows: SELECTED[kernel].apply_experts(x, ids, stacked),
    lambda x, ids, stacked, kernel, rows: (*ids.shape, rows),
)
