"""The operators of experts whose inputs are int8, as vllm-ascend lays their weights out."""

from collections.abc import Sequence

import torch

from vllm_ext_ascend.kernels.ascend.chips import chip
from vllm_ext_ascend.kernels.rotating import times_blocks

FUSED_COLUMNS = range(128, 16001)
_MOST_FUSED_ROWS = 10240
# int8 codes, and each token's step in float32.
Rounded = tuple[torch.Tensor, torch.Tensor]


def fuses(rows: int) -> bool:
    """Whether one operator takes the first matmul of this many rows, SwiGLU and the rounding."""
    return chip() in ("A2", "A3") and rows <= _MOST_FUSED_ROWS


def rotates_as_it_rounds(columns: int) -> bool:
    return chip() in ("A2", "A3") and columns in FUSED_COLUMNS


def rounded(x: torch.Tensor, rotation: torch.Tensor | None = None) -> Rounded:
    import torch_npu

    if rotation is None:
        return torch_npu.npu_dynamic_quant(x)
    if rotates_as_it_rounds(x.shape[1]):
        return torch_npu.npu_rotate_quant(x, rotation, dst_dtype=torch.int8)
    return torch_npu.npu_dynamic_quant(times_blocks(x, rotation))


def two_terms(x: torch.Tensor) -> tuple[Rounded, Rounded]:
    """Return x in 16 bits, as the sum of its rounding to int8 and that of the remainder."""
    codes, steps = rounded(x)
    rest = x.addcmul(codes.to(x.dtype), steps.to(x.dtype)[:, None], value=-1)
    return (codes, steps), rounded(rest)


def product(
    inputs: Rounded,
    operands: Sequence[Sequence[torch.Tensor]],
    groups: torch.Tensor,
    counted: bool,
    dtype: torch.dtype,
) -> torch.Tensor:
    """The operands are codes, scales and, for int4, sums: each one stack, or a list by expert.

    The inputs are sorted by expert. `groups` holds each one's count of rows, or else their end.
    """
    import torch_npu

    (x, steps), (codes, scales, *rest) = inputs, operands
    if (sums := rest[0] if rest else None) is None:
        scales = [each.to(dtype if dtype == torch.bfloat16 else torch.float32) for each in scales]
    else:  # That kernel reads a dimension of groups, and counts, whatever it is given.
        scales = [each.view(*sums[0].shape[:-1], 1, -1) for each in scales]
        groups = groups if counted else torch.cat([groups[:1], groups[1:] - groups[:-1]])
        counted = True
    options = {"split_item": 2, "group_type": 0, "output_dtype": dtype, "per_token_scale": [steps]}
    return torch_npu.npu_grouped_matmul(
        [x], codes, scale=scales, bias=sums, group_list=groups, group_list_type=counted, **options
    )[0]
