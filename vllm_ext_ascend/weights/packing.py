"""Pack and unpack integer codes."""

import torch


def pack_nibbles(values: torch.Tensor) -> torch.Tensor:
    """Pack the low four bits of each integer into uint8, two along the last dimension."""
    nibbles = values.to(torch.int32) & 0x0F
    return (nibbles[..., 0::2] + nibbles[..., 1::2] * 16).to(torch.uint8).contiguous()


def nibble_values(packed: torch.Tensor) -> torch.Tensor:
    """Return the signed nibbles of each byte as float16, the low one first.

    Ascend has no shifts and no 8-bit AND on its AI cores, so this uses neither.
    """
    pairs = packed.view(torch.int8).to(torch.int16)
    low = (pairs & 7).half() - (pairs & 8).half()
    return torch.stack((low, (pairs & ~0x0F).half() / 16), dim=-1).flatten(-2)


def unpack_nibbles(packed: torch.Tensor) -> torch.Tensor:
    """Return the signed nibbles of each byte as int8, the low one first."""
    return nibble_values(packed).to(torch.int8)


def codes_of_words(words: torch.Tensor, bits: int) -> torch.Tensor:
    """Return the codes in int32 words that hold them unsigned, filled from the low bits."""
    # Flipping a code's top bit takes away the 8 or 128 that made it unsigned.
    codes = words.contiguous().view(torch.uint8) ^ (0x88 if bits == 4 else 0x80)
    return codes if bits == 4 else codes.view(torch.int8)


def words_of_codes(codes: torch.Tensor, bits: int) -> torch.Tensor:
    """Undo `codes_of_words`."""
    return codes_of_words(codes, bits).view(torch.int32)


def values_of_words(words: torch.Tensor, bits: int) -> torch.Tensor:
    """Like `codes_of_words`, with one int8 for each code."""
    codes = codes_of_words(words, bits)
    return unpack_nibbles(codes) if bits == 4 else codes


def codes_of_values(values: torch.Tensor, bits: int) -> torch.Tensor:
    return pack_nibbles(values) if bits == 4 else values.contiguous()
