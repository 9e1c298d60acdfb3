"""Take a few of a layer's rows or columns from its kernel, and multiply those in 16 bits."""

from typing import NamedTuple

import torch
from torch.nn import functional

from vllm_ext_ascend.kernels.base import Kernel, Operands


class Kept(NamedTuple):
    """The `values` of a matrix at these `indices`, along dimension `dim`. All are on the host."""

    dim: int
    indices: torch.Tensor
    values: torch.Tensor


class Split(Kernel):
    """It belongs to one layer, and reads the operands that `inner` has prepared.

    Indices become a mask and a matrix of ones, since Ascend indexes the last dimension slowly.
    """

    name = "split"

    def __init__(self, inner: Kernel, kept: Kept) -> None:
        super().__init__(inner.matmul, inner.device)
        self._inner, self._by_rows = inner, kept.dim == 0
        self._tensors = [tensor.to(self.device, copy=True) for tensor in self._made(kept)]

    def rewrite(self, kept: Kept | None) -> None:
        """Write in place, where a graph reads. With nothing `kept`, `inner` does it all."""
        fresh = self._made(kept) if kept else map(torch.tensor, (1, 0, 0))
        with torch.inference_mode():
            for tensor, values in zip(self._tensors, fresh, strict=True):
                tensor.copy_(values)

    def _made(self, kept: Kept) -> list[torch.Tensor]:
        size = self.matmul.rows if self._by_rows else self.matmul.columns
        picks = functional.one_hot(kept.indices, size)
        factors = (kept.values.T, picks) if self._by_rows else (picks.T, kept.values.T)
        return [t.to(self.matmul.dtype).contiguous() for t in (1 - picks.sum(0), *factors)]

    def apply(self, x: torch.Tensor, operands: Operands, bias: torch.Tensor | None) -> torch.Tensor:
        others, first, second = self._tensors
        if not self._by_rows:
            return self._inner.apply(x * others, operands, bias).addmm_(x @ first, second)
        out = self._inner.apply(x, operands, None).mul_(others).addmm_(x @ first, second)
        return out if bias is None else out.add_(bias)
