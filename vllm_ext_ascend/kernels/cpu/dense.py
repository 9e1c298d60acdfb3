"""A matmul with a dense 16-bit weight, for CPUs on which torch's own is slow."""

import torch
from torch.nn import functional

from vllm_ext_ascend.kernels import dispatch, selection
from vllm_ext_ascend.kernels.base import HALVES, Matmul
from vllm_ext_ascend.kernels.cpu.kernel import CpuRowsKernel
from vllm_ext_ascend.weights.scheme import Scheme

DENSE = Scheme(16, floating=True)


def is_faster(weight: torch.Tensor) -> bool:
    """With AVX2 alone, torch reads the whole weight again for each token."""
    slow = weight.dtype in HALVES and torch.backends.cpu.get_cpu_capability() == "AVX2"
    return slow and weight.is_cpu and not selection.tuned(weight.device).problem


class DenseLinear:
    """Stands for `functional.linear`, with weights of one shape and dtype."""

    def __init__(self, weight: torch.Tensor) -> None:
        rows, columns = weight.shape
        matmul = Matmul(DENSE, rows, columns, weight.dtype, torch.float32)
        self._kernel = CpuRowsKernel(matmul, weight.device)
        self._scales = torch.ones(rows, 1, dtype=torch.float32, device=weight.device)

    def __call__(
        self, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None
    ) -> torch.Tensor:
        taken = self._kernel.matmul
        fits = (weight.shape, weight.dtype) == ((taken.rows, taken.columns), taken.dtype)
        if torch.compiler.is_compiling() or not fits:
            return functional.linear(x, weight, bias)
        return dispatch.run(self._kernel, x, (weight.contiguous(), self._scales), bias)
