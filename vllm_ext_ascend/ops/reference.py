"""The plain backend: exact, in torch alone, for any device. It expands a matrix on every call."""

import torch
from torch.nn import functional

from vllm_ext_ascend.constants import GROUP_SIZE


def decode_fp8(weight: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    """Return the float32 values of e4m3 bytes, with no float8 operation."""
    code = weight.to(torch.int32)
    magnitude = code & 0x7F
    # Moved into a float32, the exponent needs its bias raised from 7 to 127.
    normal = (magnitude * 2**20 + 120 * 2**23).view(torch.float32)
    value = torch.where(magnitude < 8, magnitude.float() * 2**-9, normal)
    return torch.where(code < 0x80, value, -value) * scale.float()


def decode_int4(weight: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    """Return the float32 values of packed nibbles."""
    even = ((weight & 0x0F) * 16).view(torch.int8)
    odd = (weight & 0xF0).view(torch.int8)
    sixteenfold = torch.stack((even, odd), dim=-1).view(*scale.shape, GROUP_SIZE)
    return (sixteenfold.float() / 16 * scale.float().unsqueeze(-1)).flatten(-2)


class ReferenceBackend:
    """What every backend computes. A tuned one overrides the operations that it does faster."""

    name = "reference"

    def linear(
        self,
        x: torch.Tensor,
        weight: torch.Tensor,
        scale: torch.Tensor,
        bias: torch.Tensor | None,
        int4: bool,
    ) -> torch.Tensor:
        dense = (decode_int4 if int4 else decode_fp8)(weight, scale).to(x.dtype)
        return functional.linear(x, dense, None if bias is None else bias.to(x.dtype))

    def embedding(
        self, ids: torch.Tensor, weight: torch.Tensor, scale: torch.Tensor, dtype: torch.dtype
    ) -> torch.Tensor:
        rows = functional.embedding(ids, weight)
        return decode_fp8(rows, functional.embedding(ids, scale)).to(dtype)
