"""The rotation that spreads a few huge inputs over a block, so that all of them round well.

R is Sylvester's Hadamard matrix, times the largest power of two that keeps it from lengthening a
vector. Its entries are exact in 16 bits, which 1/√128 is not. A layer holds W·R⁻¹ and meets x·R.
"""

import torch

_FACTOR = 32


def rotation_matrix(block: int) -> torch.Tensor:
    """Return R on the host, in float32. It is symmetric."""
    return _hadamard(block, torch.full((1, 1), _gain(block), dtype=torch.float32, device="cpu"))


def rotate(values: torch.Tensor, block: int) -> torch.Tensor:
    """Multiply each block of the last dimension by R."""
    return _transform(values, block, _gain(block))


def counter_rotate(values: torch.Tensor, block: int) -> torch.Tensor:
    """Multiply each block of the last dimension by R⁻¹."""
    return _transform(values, block, 1 / (block * _gain(block)))


def norm_of_rotation(block: int) -> float:
    """Return the factor by which R changes a vector's length: 1, or 1/√2."""
    return _gain(block) * block**0.5


def _gain(block: int) -> float:
    return 2.0 ** -(block.bit_length() // 2)


def _hadamard(size: int, corner: torch.Tensor) -> torch.Tensor:
    """Grow the matrix on its first entry's device, since a graph cannot copy from the host."""
    if size == 1:
        return corner
    half = _hadamard(size // 2, corner)
    return torch.cat([torch.cat([half, half], 1), torch.cat([half, -half], 1)])


def _transform(values: torch.Tensor, block: int, gain: float) -> torch.Tensor:
    """A wide matrix is the Kronecker product of two narrow ones, which cost far less."""
    inner = block if block <= 2 * _FACTOR else _FACTOR
    result = values.reshape(-1, inner) @ _hadamard(inner, values.new_full((1, 1), gain))
    if outer := block // inner * (block > inner):
        result = _hadamard(outer, values.new_ones((1, 1))) @ result.view(-1, outer, inner)
    return result.view(values.shape)
