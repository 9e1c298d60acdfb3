"""The plain backend: exact, in torch alone, for any device. It expands a matrix on every call."""

import torch
from torch.nn import functional

from vllm_ext_ascend.constants import GROUP_SIZE
from vllm_ext_ascend.ops.formats import INT8_GROUP, Form


def widen(scale: torch.Tensor) -> torch.Tensor:
    """Return scales as float32, with no BF16 operation: the Ascend 310P has none."""
    if scale.dtype != torch.bfloat16:
        return scale.float()
    return (scale.view(torch.int16).to(torch.int32) * 2**16).view(torch.float32)


def decode_fp8(weight: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    """Return the float32 values of e4m3 bytes, with no float8 operation."""
    code = weight.to(torch.int32)
    magnitude = code & 0x7F
    # Moved into a float32, the exponent needs its bias raised from 7 to 127.
    normal = (magnitude * 2**20 + 120 * 2**23).view(torch.float32)
    value = torch.where(magnitude < 8, magnitude.float() * 2**-9, normal)
    return torch.where(code < 0x80, value, -value) * widen(scale)


def unpack_int4(weight: torch.Tensor) -> torch.Tensor:
    """Return each nibble times 16, as int8 of shape (rows, groups, 16)."""
    even = ((weight & 0x0F) * 16).view(torch.int8)
    odd = (weight & 0xF0).view(torch.int8)
    return torch.stack((even, odd), dim=-1).flatten(-2).unflatten(-1, (-1, GROUP_SIZE))


def decode_int4(weight: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    """Return the float32 values of packed nibbles."""
    return (unpack_int4(weight).float() / 16 * widen(scale).unsqueeze(-1)).flatten(-2)


def decode_int8(weight: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    """Return the float32 values of the int8 form."""
    spread = widen(scale).unsqueeze(-1).expand(-1, -1, INT8_GROUP).flatten(-2)
    return weight.float() * spread[:, : weight.shape[1]]


DECODERS = {Form.INT4: decode_int4, Form.FP8: decode_fp8, Form.INT8: decode_int8}


class ReferenceBackend:
    """What every backend computes."""

    def linear(
        self,
        x: torch.Tensor,
        weight: torch.Tensor,
        scale: torch.Tensor,
        bias: torch.Tensor | None,
        int4: bool,
    ) -> torch.Tensor:
        dense = DECODERS[Form.of(weight, int4)](weight, scale).to(x.dtype)
        return functional.linear(x, dense, None if bias is None else bias.to(x.dtype))

    def embedding(
        self, ids: torch.Tensor, weight: torch.Tensor, scale: torch.Tensor, dtype: torch.dtype
    ) -> torch.Tensor:
        # The bits are gathered as float16, for the same reason as in `widen`.
        factor = functional.embedding(ids, scale.view(torch.float16)).view(scale.dtype)
        return decode_fp8(functional.embedding(ids, weight), factor).to(dtype)
