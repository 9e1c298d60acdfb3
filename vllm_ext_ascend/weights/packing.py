"""Pack and unpack integer codes, with operations that every NPU runs on its AI cores."""

import torch


def pack_nibbles(values: torch.Tensor) -> torch.Tensor:
    """Pack the low four bits of each integer into uint8, two along the last dimension."""
    nibbles = values.to(torch.int32) & 0x0F
    return (nibbles[..., 0::2] + nibbles[..., 1::2] * 16).to(torch.uint8)


def unpack_nibbles(packed: torch.Tensor) -> torch.Tensor:
    """Return the signed nibbles of each byte as int8, the low one first."""
    pairs = packed.view(torch.int8).to(torch.int32)
    low = ((pairs + 8) & 0x0F) - 8
    high = (pairs & ~0x0F).to(torch.float16) / 16
    return torch.stack((low.to(torch.int8), high.to(torch.int8)), dim=-1).flatten(-2)
