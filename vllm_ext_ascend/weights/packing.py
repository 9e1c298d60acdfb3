"""Pack and unpack integer codes."""

import torch


def pack_nibbles(values: torch.Tensor) -> torch.Tensor:
    """Pack the low four bits of each integer into uint8, two along the last dimension."""
    nibbles = values.to(torch.int32) & 0x0F
    return (nibbles[..., 0::2] + nibbles[..., 1::2] * 16).to(torch.uint8).contiguous()


def nibble_values(packed: torch.Tensor) -> torch.Tensor:
    """Return the signed nibbles of each byte as float16, the low one first.

    Ascend's AI cores have no shifts and no 8-bit AND, and the 310P's cannot cast a byte to int16.
    So this is float16 arithmetic, in which every step is exact.
    """
    sixteenths = packed.view(torch.int8).half().mul_(1 / 16)
    high = sixteenths.floor()
    # What is left after the nearest integer lies in [-8, 7] sixteenths, as a signed nibble does.
    low = sixteenths.sub_((sixteenths + 0.5).floor_()).mul_(16)
    return torch.stack((low, high), dim=-1).flatten(-2)


def unpack_nibbles(packed: torch.Tensor) -> torch.Tensor:
    """Return the signed nibbles of each byte as int8, the low one first."""
    return nibble_values(packed).to(torch.int8)


def codes_of_words(words: torch.Tensor, bits: int) -> torch.Tensor:
    """Return the codes in int32 words that hold them unsigned, filled from the low bits."""
    # Flipping a code's top bit takes away the 8 or 128 that made it unsigned. Ascend's AI cores
    # have no 8-bit XOR, so whole words are flipped.
    top_bits = (0x8888_8888 if bits == 4 else 0x8080_8080) - 2**32
    # Flat, since a single row counts as contiguous whatever its stride, which `view` may refuse.
    flipped = words.contiguous().flatten().view(torch.int32) ^ top_bits
    return flipped.view(torch.uint8 if bits == 4 else torch.int8).view(*words.shape[:-1], -1)


def words_of_codes(codes: torch.Tensor, bits: int) -> torch.Tensor:
    """Undo `codes_of_words`."""
    return codes_of_words(codes, bits).view(torch.int32)


def values_of_words(words: torch.Tensor, bits: int) -> torch.Tensor:
    """Like `codes_of_words`, with one int8 for each code."""
    codes = codes_of_words(words, bits)
    return unpack_nibbles(codes) if bits == 4 else codes


def codes_of_values(values: torch.Tensor, bits: int) -> torch.Tensor:
    return pack_nibbles(values) if bits == 4 else values.contiguous()
