"""The rotation that spreads a few huge inputs over a block, so that all of them round well.

R is Sylvester's Hadamard matrix, times the largest power of two that keeps it from lengthening a
vector. Its entries are exact in 16 bits, which 1/√128 is not. A layer meets x·R, and holds W·R⁻ᵀ.

Sylvester's first column is all ones, so it gathers a constant offset into one large value. With
`signs`, the seed of a sign for each row, it spreads that too. Without them R is symmetric.
"""

import functools
import random

import numpy as np
import torch

_FACTOR = 32


def rotation_matrix(block: int, signs: int = 0) -> torch.Tensor:
    """Return R on the host, in float32."""
    return _hadamard(block, _gain(block), signs).clone()


def rotate(values: torch.Tensor, block: int, signs: int = 0) -> torch.Tensor:
    """Multiply each block of the last dimension by Rᵀ, which undoes `counter_rotate`."""
    return _transform(values, block, _gain(block), signs, transposed=True)


def counter_rotate(values: torch.Tensor, block: int, signs: int = 0) -> torch.Tensor:
    """Multiply each block of the last dimension by R⁻ᵀ."""
    return _transform(values, block, 1 / (block * _gain(block)), signs, transposed=False)


def norm_of_rotation(block: int) -> float:
    """Return the factor by which R changes a vector's length: 1, or 1/√2."""
    return _gain(block) * block**0.5


def _gain(block: int) -> float:
    return 2.0 ** -(block.bit_length() // 2)


@functools.cache
def _hadamard(size: int, gain: float, signs: int) -> torch.Tensor:
    """It is kept on the host, since level-2 sleep would discard it on a device."""
    flips = random.Random(signs).getrandbits(size) if signs else 0
    matrix = np.full((1, 1), gain, np.float32)
    while len(matrix) < size:
        matrix = np.block([[matrix, matrix], [matrix, -matrix]])
    matrix[[row for row in range(size) if flips >> row & 1]] *= -1
    with torch.inference_mode(False):
        return torch.from_numpy(matrix)


def _transform(
    values: torch.Tensor, block: int, gain: float, signs: int, transposed: bool
) -> torch.Tensor:
    """Sylvester's wide matrix is the Kronecker product of two narrow ones, which cost far less."""
    inner = block if signs or block <= 2 * _FACTOR else _FACTOR
    matrix = _hadamard(inner, gain, signs).to(values)
    result = values.reshape(-1, inner) @ (matrix.T if transposed else matrix)
    if block > inner:
        outer = block // inner
        result = _hadamard(outer, 1.0, 0).to(values) @ result.view(-1, outer, inner)
    return result.view(values.shape)
