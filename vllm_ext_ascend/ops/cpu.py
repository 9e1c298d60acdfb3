"""The tuned CPU backend: the C++ kernels of `csrc`, on torch's own OpenMP threads."""

import ctypes
import functools
from ctypes import c_int, c_int64, c_void_p
from pathlib import Path
from typing import Any

import torch
from torch.nn import functional

from vllm_ext_ascend.ops import cpu_build
from vllm_ext_ascend.ops.formats import Form
from vllm_ext_ascend.ops.routes import FLOATS, MANY, Route

# The fused kernels match a float32 GEMM on AVX2 and AVX-512. Where torch's GEMM has BF16, AMX or
# NEON instructions, it is expected to repay an expansion from about this many tokens on.
_EXPAND_FROM = 64
_EXPANDED_WEIGHTS = 2**21


def routes(device: torch.device) -> list[Route]:
    tuned = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    always_fused = tuned and not torch.cpu._is_avx512_bf16_supported()
    return routes_of(cpu_build.build(), MANY if always_fused else _EXPAND_FROM)


def routes_of(path: Path, expand_from: int) -> list[Route]:
    """Use one build of the kernels. From `expand_from` tokens on, expand into torch's GEMM."""
    library = ctypes.CDLL(str(path))
    matrix: list[Any] = [c_int, c_void_p, c_void_p, c_int64, c_int64, c_int, c_void_p, c_int]
    library.expand.argtypes = matrix
    library.linear.argtypes = [*matrix, c_void_p, c_void_p, c_int64]
    products = [
        Route(form, name, functools.partial(kernel, library, form is Form.INT4), tokens, FLOATS)
        for form in (Form.INT4, Form.FP8)
        for name, kernel, tokens in (
            ("fused", _fused, range(1, expand_from)),
            ("expanded", _expanded, range(expand_from, MANY)),
        )
        if tokens
    ]
    gather = functools.partial(_gather, library)
    return [*products, Route(Form.TABLE, "gather", gather, dtypes=FLOATS)]


def _fused(
    library: ctypes.CDLL,
    int4: bool,
    x: torch.Tensor,
    weight: torch.Tensor,
    scale: torch.Tensor,
    bias: torch.Tensor | None,
) -> torch.Tensor:
    if x.dtype == torch.float16:
        x, bias = x.float(), None if bias is None else bias.float()
    out = x.new_empty((len(x), len(weight)))
    offset = None if bias is None else bias.data_ptr()
    if library.linear(*_matrix_arguments(weight, scale, int4, out), x.data_ptr(), offset, len(x)):
        raise MemoryError("no memory left for the inputs of a compressed product")
    return out


def _expanded(
    library: ctypes.CDLL,
    int4: bool,
    x: torch.Tensor,
    weight: torch.Tensor,
    scale: torch.Tensor,
    bias: torch.Tensor | None,
) -> torch.Tensor:
    if x.dtype != torch.bfloat16 or not torch.cpu._is_avx512_bf16_supported():
        x, bias = x.float(), None if bias is None else bias.float()
    rows, columns = len(weight), x.shape[1]
    step = max(_EXPANDED_WEIGHTS // columns // 64, 1) * 64
    scratch, out = x.new_empty((min(step, rows), columns)), x.new_empty((len(x), rows))
    for start in range(0, rows, step):
        block = slice(start, start + step)
        dense = scratch[: rows - start]
        library.expand(*_matrix_arguments(weight[block], scale[block], int4, dense))
        out[:, block] = functional.linear(x, dense, None if bias is None else bias[block])
    return out


def _gather(
    library: ctypes.CDLL,
    ids: torch.Tensor,
    weight: torch.Tensor,
    scale: torch.Tensor,
    dtype: torch.dtype,
) -> torch.Tensor:
    codes, factor = (functional.embedding(ids.view(-1), table) for table in (weight, scale))
    out = codes.new_empty(codes.shape, dtype=dtype if dtype == torch.bfloat16 else torch.float32)
    library.expand(*_matrix_arguments(codes, factor, False, out))
    return out.view(*ids.shape, -1).to(dtype)


def _matrix_arguments(
    weight: torch.Tensor, scale: torch.Tensor, int4: bool, out: torch.Tensor
) -> tuple[int, ...]:
    rows, width = weight.shape
    return (
        int4,
        weight.data_ptr(),
        scale.data_ptr(),
        rows,
        2 * width if int4 else width,
        out.dtype == torch.bfloat16,
        out.data_ptr(),
        torch.get_num_threads(),
    )
