"""The tuned CPU backend: the C++ kernels of `csrc`, on torch's own OpenMP threads."""

import ctypes
from ctypes import c_int, c_int64, c_void_p
from pathlib import Path
from typing import Any

import torch
from torch.nn import functional

from vllm_ext_ascend.ops import cpu_build
from vllm_ext_ascend.ops.reference import ReferenceBackend

# The fused kernels are 256 bits wide and match any GEMM that is. On other CPUs, torch's GEMM
# (AVX-512, AMX, NEON) is expected to repay an expansion from about this many tokens on.
_EXPAND_FROM = 64
_EXPANDED_WEIGHTS = 2**21


class CpuBackend(ReferenceBackend):
    """One build of the kernels. From `expand_from` tokens on, it expands into torch's GEMM."""

    name = "cpu"

    def __init__(self, library: Path, expand_from: int | None) -> None:
        self._library = ctypes.CDLL(str(library))
        matrix: list[Any] = [c_int, c_void_p, c_void_p, c_int64, c_int64, c_int, c_void_p, c_int]
        self._library.expand.argtypes = matrix
        self._library.linear.argtypes = [*matrix, c_void_p, c_void_p, c_int64]
        self._expand_from = expand_from
        self._bfloat16_gemm = torch.cpu._is_avx512_bf16_supported()

    def linear(
        self,
        x: torch.Tensor,
        weight: torch.Tensor,
        scale: torch.Tensor,
        bias: torch.Tensor | None,
        int4: bool,
    ) -> torch.Tensor:
        tokens = x.numel() // x.shape[-1]
        expand = self._expand_from is not None and tokens >= self._expand_from
        narrow = x.dtype == torch.bfloat16 and (self._bfloat16_gemm or not expand)
        inputs = (x if narrow else x.float()).contiguous()
        if bias is not None:
            bias = bias.to(inputs.dtype).contiguous()
        weight, scale = weight.contiguous(), scale.contiguous()
        out = inputs.new_empty((*x.shape[:-1], weight.shape[0]))
        if expand:
            self._expand_and_multiply(inputs, weight, scale, bias, int4, out)
        elif out.numel() and self._library.linear(
            *_matrix_arguments(weight, scale, int4, out),
            inputs.data_ptr(),
            None if bias is None else bias.data_ptr(),
            tokens,
        ):
            raise MemoryError("no memory left for the inputs of a compressed product")
        return out if out.dtype == x.dtype else out.to(x.dtype)

    def _expand_and_multiply(
        self,
        x: torch.Tensor,
        weight: torch.Tensor,
        scale: torch.Tensor,
        bias: torch.Tensor | None,
        int4: bool,
        out: torch.Tensor,
    ) -> None:
        rows, columns = weight.shape[0], x.shape[-1]
        step = max(_EXPANDED_WEIGHTS // columns // 64, 1) * 64
        scratch = x.new_empty((min(step, rows), columns))
        for start in range(0, rows, step):
            block = slice(start, start + step)
            dense = scratch[: rows - start]
            self._library.expand(*_matrix_arguments(weight[block], scale[block], int4, dense))
            out[..., block] = functional.linear(x, dense, None if bias is None else bias[block])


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


def load() -> CpuBackend:
    avx2_at_most = torch.backends.cpu.get_cpu_capability() == "AVX2"
    return CpuBackend(cpu_build.build(), None if avx2_at_most else _EXPAND_FROM)
