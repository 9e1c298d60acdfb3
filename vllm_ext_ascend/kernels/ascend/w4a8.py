"""W4A8: int4 with one scale a row meets int8 inputs in `npu_grouped_matmul`, at any batch size."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch

from vllm_ext_ascend.kernels.ascend.int8_experts import FUSED_COLUMNS
from vllm_ext_ascend.kernels.ascend.operands import in_nz, padded
from vllm_ext_ascend.kernels.ascend.quant import GroupedQuant
from vllm_ext_ascend.kernels.base import (
    EXPERTS,
    LINEARS,
    Limits,
    Matmul,
    Operands,
    stack_each,
)
from vllm_ext_ascend.weights.packing import pack_nibbles
from vllm_ext_ascend.weights.scheme import W4A8
from vllm_ext_ascend.weights.weight import QuantizedWeight, widen

_MOST_COLUMNS, _ALIGNMENT, _MOST_PARTS = 18432, 64, 8
_LISTED_TOKENS, _MOST_CHECKED_TOKENS = 2048, 12288


class W4A8Kernel(GroupedQuant):
    """A linear layer is one expert. A wider one than the operator takes is a few, side by side.

    Operands are codes, scales and a bias that the operator needs: it multiplies by x - 8.
    """

    name = "w4a8"
    layers, scheme = (LINEARS, EXPERTS), W4A8

    def __init__(self, matmul: Matmul, device: torch.device) -> None:
        super().__init__(matmul, device)
        self._parts = self._count_parts(matmul) or 1
        self._counts: torch.Tensor | None = None

    @classmethod
    def _count_parts(cls, matmul: Matmul) -> int | None:
        unit = math.lcm(_ALIGNMENT, matmul.scheme.rotation or 1)
        most = FUSED_COLUMNS[-1] if cls.rotates else _MOST_COLUMNS
        counts = range(math.ceil(matmul.columns / most), _MOST_PARTS + 1)
        return next((count for count in counts if not matmul.columns % (count * unit)), None)

    @classmethod
    def limits(cls, matmul: Matmul, experts: bool) -> Limits:
        parts = cls._count_parts(matmul)
        yield from super().limits(replace(matmul, columns=matmul.columns // (parts or 1)), experts)
        yield not parts, f"columns that do not divide into equal multiples of {_ALIGNMENT}"
        yield experts and parts != 1, "experts of so many columns"

    @classmethod
    def takes_unpadded(cls, matmul: Matmul) -> bool:
        """Whether vllm-ascend's own layout of such experts suits the operator."""
        return cls._count_parts(matmul) == 1 and not matmul.rows % _ALIGNMENT

    def prepare_block(self, weight: QuantizedWeight) -> Operands:
        # Each count of tokens is a view of this list, where filling a tensor would be a call. It is
        # written anew, since level-2 sleep discards it.
        listed = torch.arange(_LISTED_TOKENS, device=self.device)[:, None].repeat(1, self._parts)
        with torch.inference_mode():
            self._counts = listed if self._counts is None else self._counts.copy_(listed)
        codes = weight.codes.unflatten(1, (self._parts, -1)).transpose(0, 1)
        scales = weight.scales.expand(self._parts, -1, -1)
        return self.prepare_experts(QuantizedWeight(weight.scheme, codes, scales))

    def prepare_experts(self, stacked: QuantizedWeight) -> Operands:
        self._prepare_rounding()
        codes, *others = stack_each(self._lay_out, stacked)
        return [in_nz(codes).view(torch.int32), *others]

    def _lay_out(self, weight: QuantizedWeight) -> Operands:
        weight = padded(weight, _ALIGNMENT)
        values, scales = weight.code_values(), widen(weight.scales).view(-1)
        # Each float32 scale is the low half of an int64.
        wide = torch.stack([scales, torch.zeros_like(scales)], dim=1).view(torch.int64).view(1, -1)
        return [pack_nibbles(values.T).view(torch.int8), wide, offset_sums(values, scales)]

    def apply_block(
        self, x: torch.Tensor, operands: Operands, bias: torch.Tensor | None
    ) -> torch.Tensor:
        tokens, parts = len(x), self._parts
        if self._counts is not None and tokens < _LISTED_TOKENS:
            counts = self._counts[tokens]
        else:
            counts = torch.full((parts,), tokens, dtype=torch.int64, device=x.device)
        rows = x.view(tokens, parts, -1).transpose(0, 1).flatten(0, 1).contiguous()
        out = self.apply_sorted(rows, operands, counts, counted=True)
        out = out if parts == 1 else out.view(parts, tokens, -1).sum(0)
        return out if bias is None else out[:, : len(bias)] + bias

    def token_counts(self) -> Sequence[int]:
        """Beyond a quarter as many tokens an expert as it has rows, CANN takes another kernel."""
        many = self.matmul.rows * 3 // 8 + 3  # The check gives an expert two thirds of them.
        return (1, 130, many) if many <= _MOST_CHECKED_TOKENS else (1, 130)


class RotateW4A8(W4A8Kernel):
    name = "rotate-w4a8"
    rotates = True


def offset_sums(values: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    return values.float().sum(1) * scales * 8
