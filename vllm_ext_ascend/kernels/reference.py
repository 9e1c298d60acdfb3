"""The portable kernel: exact, in torch alone, for any device. It expands a matrix on every call."""

import torch
from torch.nn import functional

from vllm_ext_ascend.kernels.base import Matmul, Operands
from vllm_ext_ascend.kernels.blocks import EXPANDED_WEIGHTS, BlockedKernel
from vllm_ext_ascend.weights.weight import QuantizedWeight


class Reference(BlockedKernel):
    name = "portable"
    rotates = True  # It turns the weight back instead.
    most_weights = EXPANDED_WEIGHTS // 4  # It holds several float32 copies of what it expands.

    @classmethod
    def takes(cls, matmul: Matmul, device: torch.device) -> bool:
        return True

    def apply_block(
        self, x: torch.Tensor, operands: Operands, bias: torch.Tensor | None
    ) -> torch.Tensor:
        dense = QuantizedWeight(self.matmul.scheme, *operands).dequantize()
        return functional.linear(x, dense.to(x.dtype), bias)
