"""A kernel that takes a tall matrix in blocks of rows."""

from abc import abstractmethod
from typing import ClassVar

import torch

from vllm_ext_ascend.kernels.base import Kernel, Matmul, Operands
from vllm_ext_ascend.weights.weight import QuantizedWeight

# The most weights that a kernel expands at a time. An output layer has several times as many.
EXPANDED_WEIGHTS = 2**26
ROW_ALIGNMENT = 64


class BlockedKernel(Kernel):
    """Its operands are those of each block in turn."""

    most_rows: ClassVar[int] = 2**62
    most_weights: ClassVar[int] = 2**62

    def __init__(self, matmul: Matmul, device: torch.device) -> None:
        super().__init__(matmul, device)
        most = min(self.most_rows, self.most_weights // matmul.columns)
        step = max(most // ROW_ALIGNMENT, 1) * ROW_ALIGNMENT
        self.blocks = [slice(start, start + step) for start in range(0, matmul.rows, step)]

    def prepare_block(self, weight: QuantizedWeight) -> Operands:
        return super().prepare(weight)

    @abstractmethod
    def apply_block(
        self, x: torch.Tensor, operands: Operands, bias: torch.Tensor | None
    ) -> torch.Tensor: ...

    def prepare(self, weight: QuantizedWeight) -> Operands:
        if len(self.blocks) == 1:
            return self.prepare_block(weight)
        return [tensor for block in self.blocks for tensor in self.prepare_block(weight[block])]

    def apply(self, x: torch.Tensor, operands: Operands, bias: torch.Tensor | None) -> torch.Tensor:
        if len(self.blocks) == 1:
            return self.apply_block(x, operands, bias)
        each = len(operands) // len(self.blocks)
        parts = [
            self.apply_block(
                x, operands[i * each : (i + 1) * each], None if bias is None else bias[block]
            )
            for i, block in enumerate(self.blocks)
        ]
        return torch.cat(parts, dim=1)
