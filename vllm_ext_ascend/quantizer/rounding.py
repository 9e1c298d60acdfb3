"""Round dense matrices to a scheme: int4 or int8 with no zero points, or FP8."""

import math

import torch

from vllm_ext_ascend.constants import GROUP_SIZE
from vllm_ext_ascend.weights.packing import pack_nibbles
from vllm_ext_ascend.weights.rotation import counter_rotate
from vllm_ext_ascend.weights.scheme import Scheme
from vllm_ext_ascend.weights.weight import QuantizedWeight

# Weights rounded at once: on a CPU, few enough for the scale search to stay in cache.
_CPU_BLOCK, _DEVICE_BLOCK = 2**17, 2**24
_FP8_MAX = 448.0
# Where the search puts a group's largest weight. The range is -8 to 7, and scales are signed, so
# the wider negative side serves peaks of either sign; beyond it the peak is clipped.
_FINE_LEVELS = (*(-step / 4 for step in range(25, 37)), 6.0, 6.4, 6.8, 7.2, 7.6)
# Without calibration, clipping more lowers the weights' error but raises the model's.
_LEVELS = (-7.0, -7.25, -7.5, -7.75, -8.0, -8.25)
# A rotated row is long and nearly normal, so it gains from clipping, and nothing from a sign.
_ROTATED_LEVELS = (7.5, 8.5, 9.5, 10.5, 12.0)


def round_matrix(
    matrix: torch.Tensor,
    scheme: Scheme,
    dtype: torch.dtype = torch.bfloat16,
    one_scale: bool = False,
) -> QuantizedWeight:
    """Round each weight to its nearest code, with scales in `dtype`, a few rows at a time.

    With `one_scale`, all rows of an 8-bit matrix get the same scale.
    """
    rows, columns = matrix.shape
    if scheme.rotation:
        matrix = counter_rotate(matrix.float(), scheme.rotation)
    kind = torch.int8 if scheme.bits == 8 and not scheme.fp8 else torch.uint8
    codes = matrix.new_empty(rows, columns * scheme.bits // 8, dtype=kind)
    scales = find_scales(matrix, scheme, dtype, one_scale)
    for at in row_blocks(matrix):
        groups = matrix[at].float().unflatten(1, (scales.shape[1], -1))
        ratios = groups / divisors(scales[at].float())[..., None]
        codes[at] = pack(nearest(ratios, scheme).flatten(1), scheme)
    return QuantizedWeight(scheme, codes, scales)


def relative_error(original: torch.Tensor, weight: QuantizedWeight) -> float:
    lost = whole = 0.0
    for at in row_blocks(original):
        block = original[at].float()
        lost += float(weight[at].dequantize().sub_(block).square_().sum())
        whole += float(block.square().sum())
    return math.sqrt(lost / whole) if whole else 0.0


def row_blocks(matrix: torch.Tensor) -> list[slice]:
    step = max((_CPU_BLOCK if matrix.is_cpu else _DEVICE_BLOCK) // matrix.shape[1], 1)
    return [slice(start, start + step) for start in range(0, len(matrix), step)]


def find_scales(
    matrix: torch.Tensor,
    scheme: Scheme,
    dtype: torch.dtype,
    one_scale: bool = False,
    importance: torch.Tensor | None = None,
) -> torch.Tensor:
    """Return (rows, groups) scales. An int4 group's error is weighted by column `importance`."""
    rows, columns = matrix.shape
    size = scheme.group or columns
    if scheme.bits == 8:
        groups = matrix.unflatten(1, (-1, size))
        largest = torch.maximum(groups.amax(-1), -groups.amin(-1)).float()
        if one_scale:
            largest = largest.max().repeat(rows, 1)
        return (largest / (_FP8_MAX if scheme.fp8 else 127)).to(dtype)
    levels = _FINE_LEVELS if size <= GROUP_SIZE or importance is not None else _LEVELS
    levels = _ROTATED_LEVELS if scheme.rotation else levels
    scales = matrix.new_empty(rows, columns // size, dtype=dtype)
    for at in row_blocks(matrix):
        block = matrix[at]
        # One group a column, so that sums over a group vectorise.
        groups = block.reshape(-1, size).float().T.contiguous()
        weights = None if importance is None else importance.view(-1, size).T.repeat(1, len(block))
        scales[at] = _search(groups, levels, weights).view(len(block), -1)
    return scales


def _search(
    groups: torch.Tensor, levels: tuple[float, ...], importance: torch.Tensor | None
) -> torch.Tensor:
    highest, lowest = groups.amax(0), groups.amin(0)
    peak = torch.where(highest > -lowest, highest, lowest)
    peak = peak.abs() if levels is _ROTATED_LEVELS else peak
    unit = groups / divisors(peak)
    best_scale, best_gain = torch.zeros_like(peak), torch.zeros_like(peak)
    codes, product = torch.empty_like(unit), torch.empty_like(unit)
    for level in levels:
        # For fixed codes q, the best scale is w·q / q·q, and it removes (w·q)² / q·q of the error.
        torch.mul(unit, level, out=codes).round_().clamp_(-8, 7)
        weighted = codes if importance is None else codes * importance
        overlap = torch.mul(unit, weighted, out=product).sum(0)
        scale = overlap / divisors(codes.mul_(weighted).sum(0))
        gain = scale * overlap
        best_scale = torch.where(gain > best_gain, scale, best_scale)
        best_gain = torch.maximum(gain, best_gain)
    return best_scale * peak


def divisors(scales: torch.Tensor) -> torch.Tensor:
    return torch.where(scales == 0, 1, scales)


def nearest(ratios: torch.Tensor, scheme: Scheme) -> torch.Tensor:
    """Turn each weight ÷ scale into the value of its nearest code, in place."""
    if not scheme.fp8:
        return ratios.round_().clamp_(*((-8, 7) if scheme.bits == 4 else (-127, 127)))
    # An eighth of the power of two below, since most NPUs have no float8 type to cast to.
    exponents = ratios.clamp_(-_FP8_MAX, _FP8_MAX).view(torch.int32) & 0x7F800000
    step = exponents.view(torch.float32).clamp_(min=2**-6).div_(8)
    return ratios.div_(step).round_().mul_(step)


def pack(values: torch.Tensor, scheme: Scheme) -> torch.Tensor:
    """Return the values of codes as `QuantizedWeight` holds them."""
    if scheme.fp8:
        return values.cpu().to(torch.float8_e4m3fn).view(torch.uint8)
    return pack_nibbles(values) if scheme.bits == 4 else values.to(torch.int8)
