"""The portable kernel: exact, in torch alone, for any device. It expands a matrix on every call."""

import torch
from torch.nn import functional

from vllm_ext_ascend.kernels.base import Operands
from vllm_ext_ascend.kernels.blocks import EXPANDED_WEIGHTS, BlockedKernel
from vllm_ext_ascend.kernels.rotating import shared_rotation, times_blocks
from vllm_ext_ascend.weights.weight import QuantizedWeight


class Reference(BlockedKernel):
    name = "portable"
    rotates = True  # It turns the weight back instead.
    most_weights = EXPANDED_WEIGHTS // 4  # It holds several float32 copies of what it expands.

    def prepare_block(self, weight: QuantizedWeight) -> Operands:
        if weight.scheme.rotation:  # Now, since a graph cannot copy it from the host.
            self._rotation = shared_rotation(weight.scheme, torch.float32, self.device)
        return super().prepare_block(weight)

    def apply_block(
        self, x: torch.Tensor, operands: Operands, bias: torch.Tensor | None
    ) -> torch.Tensor:
        dense = QuantizedWeight(self.matmul.scheme.unrotated, *operands).dequantize()
        if self.matmul.scheme.rotation:
            dense = times_blocks(dense, self._rotation.T)
        return functional.linear(x, dense.to(x.dtype), bias)
