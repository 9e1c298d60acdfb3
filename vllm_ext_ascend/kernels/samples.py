"""Random weights of any scheme and size, for checks and timings."""

import torch

from vllm_ext_ascend.kernels.base import Matmul
from vllm_ext_ascend.weights.weight import QuantizedWeight

# A sample repeats this many rows. It is a prime, so that a read from a wrong offset shows.
PERIOD = 131


def sample_rows(matmul: Matmul, generator: torch.Generator) -> QuantizedWeight:
    """Return `PERIOD` rows on the host that hold every code, with scales of both signs."""
    scheme, width = matmul.scheme, matmul.columns * matmul.scheme.bits // 8
    shape = PERIOD, scheme.groups(matmul.columns)
    codes = torch.randint(256, (PERIOD, width), generator=generator, dtype=torch.uint8)
    noise = torch.randn(shape, generator=generator, dtype=torch.float32)
    scales = ((noise + noise.sign()) / (32 if scheme.bits == 4 else 128)).to(matmul.scale_dtype)
    zeros, half = None, 2 ** (scheme.bits - 1)
    if scheme.fp8:
        # One exponent a row, so that large codes cannot hide small ones that were flushed to zero.
        codes = codes & 0x87 | (torch.arange(PERIOD) % 16 * 8).to(torch.uint8)[:, None]
        codes, scales = torch.where(codes & 0x7F == 0x7F, 0, codes), scales * 4
    elif scheme.bits == 8:
        codes = codes.view(torch.int8)
    if scheme.zero_points:
        zeros = torch.randint(-half // 2, half // 2, shape, generator=generator, dtype=torch.int8)
    return QuantizedWeight(scheme, codes, scales, zeros)


def sample_weight(matmul: Matmul, *experts: int) -> QuantizedWeight:
    rows = sample_rows(matmul, torch.Generator().manual_seed(0))
    return rows[(torch.arange(matmul.rows) % PERIOD).expand(*experts, -1)]
