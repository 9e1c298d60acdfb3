"""How compressed matrices are held in memory.

| Kind | weight | scale (BF16) |
|---|---|---|
| FP8 | uint8 (N, K): the bytes of float8_e4m3fn | (N, 1) |
| int4 | uint8 (N, K/2): two's complement, even column in the low nibble | (N, K/16) |

FP8 is held as bytes because Ascend A2, A3 and 310P document no operation on a float8 tensor.
"""

import torch

from vllm_ext_ascend.constants import GROUP_SIZE


def check_operands(
    x: torch.Tensor,
    weight: torch.Tensor,
    scale: torch.Tensor,
    bias: torch.Tensor | None,
    int4: bool,
) -> None:
    """Refuse operands that would make a kernel read outside them."""
    rows, columns = weight.shape[0], x.shape[-1]
    if int4:
        shapes = (rows, columns / 2), (rows, columns / GROUP_SIZE)
    else:
        shapes = (rows, columns), (rows, 1)
    if (
        (weight.shape, scale.shape) != shapes
        or (weight.dtype, scale.dtype) != (torch.uint8, torch.bfloat16)
        or (bias is not None and (bias.shape != (rows,) or bias.device != x.device))
        or not x.device == weight.device == scale.device
        or not columns
    ):
        operands = {"x": x, "weight": weight, "scale": scale, "bias": bias}
        found = ", ".join(
            f"{name} {tuple(tensor.shape)} {tensor.dtype} on {tensor.device}"
            for name, tensor in operands.items()
            if tensor is not None
        )
        raise ValueError(f"operands do not form an {'int4' if int4 else 'FP8'} product: {found}")
