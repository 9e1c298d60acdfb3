"""Expand a weight in 16 bits for a dense matmul, where the chip has no operator that reads it."""

import torch
from torch.nn import functional

from vllm_ext_ascend.kernels.ascend.chips import chip
from vllm_ext_ascend.kernels.ascend.operands import factors
from vllm_ext_ascend.kernels.base import HALVES, LINEARS, Limits, Matmul, Operands
from vllm_ext_ascend.kernels.blocks import EXPANDED_WEIGHTS, BlockedKernel
from vllm_ext_ascend.weights.packing import nibble_values
from vllm_ext_ascend.weights.weight import QuantizedWeight


class Expanded(BlockedKernel):
    name = "expanded"
    layers, dtypes = (LINEARS,), HALVES
    most_weights = EXPANDED_WEIGHTS

    @classmethod
    def limits(cls, matmul: Matmul, experts: bool) -> Limits:
        yield matmul.scheme.floating and not matmul.scheme.fp8, "FP4"

    def prepare_block(self, weight: QuantizedWeight) -> Operands:
        if weight.scheme.fp8:
            scales = (factors(weight, torch.float32)[0] * 256).to(self.matmul.dtype)
            return [weight.codes, scales]
        return [weight.codes, *factors(weight, self.matmul.dtype)]

    def apply_block(
        self, x: torch.Tensor, operands: Operands, bias: torch.Tensor | None
    ) -> torch.Tensor:
        codes, scales, *offsets = operands
        if self.matmul.scheme.fp8:
            codes = _e4m3_over_256(codes)
        elif self.matmul.scheme.bits == 4:
            codes = nibble_values(codes)
        dense = codes.to(x.dtype).view(*scales.shape, -1)
        for offset in offsets:
            dense.add_(offset.unsqueeze(-1))
        return functional.linear(x, dense.mul_(scales.unsqueeze(-1)).flatten(1), bias)


def _e4m3_over_256(codes: torch.Tensor) -> torch.Tensor:
    """Move each code's bits into a float16. The shift is made in float16, which AI cores multiply.

    Small codes become subnormal. The check at load finds a chip that flushes those to zero.
    """
    shifted = codes.view(torch.int8).half().mul_(128)
    if chip() == "310P":  # Its AI cores reach int16 from float32 alone.
        shifted = shifted.float()
    return shifted.to(torch.int16).bitwise_and_(~0x407F).view(torch.float16)
