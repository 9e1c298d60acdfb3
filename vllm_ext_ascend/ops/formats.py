"""How compressed matrices are held in memory.

| Form | weight | scale |
|---|---|---|
| FP8 | uint8 (N, K): the bytes of float8_e4m3fn | BF16 (N, 1) |
| int4 | uint8 (N, K/2): two's complement, even column in the low nibble | BF16 (N, K/16) |
| int8 | int8 (N, K), stored transposed | the model's dtype (N, ceil(K/64)), stored transposed |

FP8 is held as bytes because Ascend A2, A3 and 310P document no operation on a float8 tensor.
No checkpoint holds int8: `int8.py` makes it from the other two, on request.
"""

from enum import Enum

import torch

from vllm_ext_ascend.constants import GROUP_SIZE

INT8_GROUP = 64


class Form(Enum):
    INT4 = "int4"
    FP8 = "FP8"
    INT8 = "int8"
    TABLE = "FP8 embedding"

    @staticmethod
    def of(weight: torch.Tensor, int4: bool) -> "Form":
        """`int4` tells the two forms that are held as uint8 apart."""
        return Form.INT8 if weight.dtype == torch.int8 else Form.INT4 if int4 else Form.FP8


def check_operands(
    x: torch.Tensor,
    weight: torch.Tensor,
    scale: torch.Tensor,
    bias: torch.Tensor | None,
    int4: bool,
) -> None:
    """Refuse operands that would make a kernel read outside them."""
    rows, columns = weight.shape[0], x.shape[-1]
    form, dtypes = Form.of(weight, int4), (torch.uint8, torch.bfloat16)
    if form is Form.INT4:
        shapes = (rows, columns / 2), (rows, columns / GROUP_SIZE)
    elif form is Form.INT8:
        shapes, dtypes = ((rows, columns), (rows, -(-columns // INT8_GROUP))), (torch.int8, x.dtype)
    else:
        shapes = (rows, columns), (rows, 1)
    if (
        (weight.shape, scale.shape) != shapes
        or (weight.dtype, scale.dtype) != dtypes
        or (bias is not None and (bias.shape != (rows,) or bias.device != x.device))
        or not x.device == weight.device == scale.device
        or not columns
    ):
        raise _refusal(f"{form.value} product", x=x, weight=weight, scale=scale, bias=bias)


def check_table(ids: torch.Tensor, weight: torch.Tensor, scale: torch.Tensor) -> None:
    if (
        (weight.ndim, scale.shape) != (2, (weight.shape[0], 1))
        or (weight.dtype, scale.dtype) != (torch.uint8, torch.bfloat16)
        or ids.dtype not in (torch.int32, torch.int64)
        or not ids.device == weight.device == scale.device
    ):
        raise _refusal(Form.TABLE.value, ids=ids, weight=weight, scale=scale)


def _refusal(operation: str, **operands: torch.Tensor | None) -> ValueError:
    found = ", ".join(
        f"{name} {tuple(tensor.shape)} {tensor.dtype} on {tensor.device}"
        for name, tensor in operands.items()
        if tensor is not None
    )
    return ValueError(f"operands do not form an {operation}: {found}")
