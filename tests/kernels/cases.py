"""Random weights of any scheme, the right answers for them, and the kernels of each device."""

import contextlib
import functools
import math

import pytest
import torch

from vllm_ext_ascend.kernels import selection
from vllm_ext_ascend.weights.scheme import FP8, INT8, Scheme
from vllm_ext_ascend.weights.weight import QuantizedWeight

CPU = torch.device("cpu")
SCHEMES = [
    FP8,
    INT8,
    Scheme(4, 16),
    Scheme(4, 16, zero_points=True),
    Scheme(4, 32, zero_points=True),
    Scheme(4, 64),
    Scheme(4, 128, zero_points=True),
    Scheme(4),
    Scheme(8, 16),
    Scheme(8, 128, zero_points=True),
    Scheme(8, zero_points=True),
    Scheme(8, 128, floating=True),
    Scheme(4, 16, floating=True),
]
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


@functools.cache
def rotation(block):
    """An entry's sign is the parity of the bits that its row and column share."""
    signs = [[(-1) ** (i & j).bit_count() for j in range(block)] for i in range(block)]
    return torch.tensor(signs).double() / 2 ** math.ceil(math.log2(block) / 2)


def random_weight(scheme, *shape, dtype=torch.bfloat16, seed=0):
    """Return a weight, and its values in float64 from the integers that it was made of."""
    torch.manual_seed(seed)
    half, groups = 2 ** (scheme.bits - 1), (*shape[:-1], shape[-1] // (scheme.group or shape[-1]))
    noise = torch.randn(groups)
    scales = ((noise + noise.sign() / 8) / half).to(dtype)
    zeros = torch.randint(-half // 2, half // 2, groups).char() if scheme.zero_points else None
    values = codes = torch.randint(-half, half, shape).char()
    if scheme.fp8:
        values = (64 * torch.randn(shape)).to(torch.float8_e4m3fn)
        codes = values.view(torch.uint8)
    elif scheme.bits == 4:
        codes = (values[..., 0::2] % 16 + 16 * (values[..., 1::2].int() % 16)).byte()
        values = E2M1[values.long() % 16] if scheme.floating else values

    def spread(tensor):
        return tensor.double().repeat_interleave(shape[-1] // groups[-1], -1)

    dense = (values.double() - (0 if zeros is None else spread(zeros))) * spread(scales)
    if block := scheme.rotation:
        dense = (dense.unflatten(-1, (-1, block)) @ rotation(block)).flatten(-2)
    return QuantizedWeight(scheme, codes, scales, zeros), dense


@contextlib.contextmanager
def using(kinds, problem=None):
    """Give every device these kernels, and forget the choices that were made with others."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(selection, "tuned", lambda _: selection.Tuned(kinds, problem))
        patch.setattr(selection, "SELECTED", {})
        try:
            _forget()
            yield
        finally:
            _forget()


def _forget():
    selection.select.cache_clear()
    selection.report_failure.cache_clear()
