"""The int8 form: one more small rounding, in return for one fused product on Ascend A2 and A3."""

import os

import torch
from torch.nn import functional

from vllm_ext_ascend.errors import InputError
from vllm_ext_ascend.ops.formats import INT8_GROUP, Form
from vllm_ext_ascend.ops.reference import DECODERS

VARIABLE = "EXT_ASCEND_INT8"
_CHOICES = {"": (), "fp8": (Form.FP8,), "all": (Form.FP8, Form.INT4)}


def requested() -> tuple[Form, ...]:
    """Return the forms that the environment asks to hold as int8."""
    value = os.environ.get(VARIABLE, "")
    if value not in _CHOICES:
        raise InputError(f"{VARIABLE} is {value!r}; set it to fp8 or all, or unset it")
    return _CHOICES[value]


def to_int8(
    weight: torch.Tensor, scale: torch.Tensor, int4: bool, dtype: torch.dtype
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return an int4 or FP8 matrix as int8 codes, and their scales in `dtype`."""
    dense = DECODERS[Form.of(weight, int4)](weight, scale)
    rows, columns = dense.shape
    groups = functional.pad(dense, (0, -columns % INT8_GROUP)).view(rows, -1, INT8_GROUP)
    # A scale that float16 holds as a subnormal would lose its precision, or become zero.
    step = (groups.abs().amax(-1) / 127).clamp_(min=torch.finfo(dtype).tiny).to(dtype)
    codes = (groups / step.float().unsqueeze(-1)).round_().clamp_(-127, 127).to(torch.int8)
    # The vendor recommends weights of shape (K, N) for a product with groups.
    return codes.flatten(1)[:, :columns].T.contiguous().T, step.T.contiguous().T
