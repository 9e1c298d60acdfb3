"""The operators by which vllm-ascend's engine takes one rank's experts, to be timed without it."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from vllm_ext_ascend.kernels.ascend import int8_experts
from vllm_ext_ascend.kernels.ascend.grouped import grouping
from vllm_ext_ascend.kernels.base import Operands
from vllm_ext_ascend.kernels.rotating import times_blocks


def as_first(operands: Operands) -> list[torch.Tensor]:
    """vllm-ascend holds the scales of W8A8's first matmul in float32, for the fused operator."""
    return [t.float() if t.dtype == torch.bfloat16 and t.ndim == 2 else t for t in operands]


@dataclass(frozen=True)
class ExpertLayer:
    """`up` and `down` are dense stacks, or a grouped kernel's operands for W8A8 or W4A8.

    `rotations` has a matrix, or None, for the inputs of each.
    """

    up: Operands
    down: Operands
    rotations: Sequence[torch.Tensor | None] = (None, None)

    def __call__(self, x: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        """Return a row for each pick, sorted by expert."""
        import torch_npu

        (first, second), dense, experts = self.rotations, len(self.up) == 1, len(self.up[0])
        rows, _, counts, steps = torch_npu.npu_moe_init_routing_v2(
            x if first is None else times_blocks(x, first),
            ids,
            active_num=ids.numel(),
            expert_num=experts,
            expert_tokens_num_type=1,
            expert_tokens_num_flag=True,
            active_expert_range=[0, experts],
            quant_mode=-1 if dense else 1,
        )

        def product(operands: Operands, x_rows: torch.Tensor, steps: torch.Tensor) -> torch.Tensor:
            if dense:
                options = grouping(x_rows, counts, counted=True)
                return torch_npu.npu_grouped_matmul([x_rows], operands, **options)[0]
            lists = [[tensor] for tensor in operands]
            return int8_experts.product((x_rows, steps), lists, counts, True, x.dtype)

        codes, scales, *_ = *self.up, None
        if codes.dtype == torch.int8 and int8_experts.fuses(codes.shape[2]):
            fused = torch_npu.npu_grouped_matmul_swiglu_quant
            return product(self.down, *fused(rows, codes, counts.cumsum(0), scales, steps)[:2])
        inner = torch_npu.npu_swiglu(product(self.up, rows, steps))
        return product(self.down, *(inner, steps) if dense else int8_experts.rounded(inner, second))
