"""Round dense matrices into the forms of `formats`."""

import torch

from vllm_ext_ascend.constants import GROUP_SIZE

_FP8_MAX = 448.0
# Where the search puts a group's largest weight. The range is -8 to 7, and scales are signed, so
# the wider negative side serves peaks of either sign; beyond it the peak is clipped.
_PEAK_LEVELS = (*(-step / 4 for step in range(25, 37)), 6.0, 6.4, 6.8, 7.2, 7.6)


def fp8_scale(largest: torch.Tensor) -> torch.Tensor:
    """Return the scale that puts the magnitude `largest` on the top code."""
    return (largest.float() / _FP8_MAX).bfloat16()


def to_fp8(matrix: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    """Return the nearest e4m3 codes, as bytes."""
    codes = _divide(matrix.float(), scale.float()).clamp_(-_FP8_MAX, _FP8_MAX)
    return codes.to(torch.float8_e4m3fn).view(torch.uint8)


def to_int4(matrix: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return packed nibbles, and for each group the scale of least squared error found."""
    rows = matrix.shape[0]
    # One group a column, so that sums over a group vectorise.
    groups = matrix.reshape(-1, GROUP_SIZE).T.float().contiguous()
    scale = _search_scale(groups).bfloat16()
    codes = _divide(groups, scale.float()).round_().clamp_(-8, 7).to(torch.int8)
    nibbles = codes.T.reshape(rows, -1).view(torch.uint8) & 0x0F
    return nibbles[:, 0::2] + nibbles[:, 1::2] * 16, scale.view(rows, -1)


def _search_scale(groups: torch.Tensor) -> torch.Tensor:
    highest, lowest = groups.amax(0), groups.amin(0)
    peak = torch.where(highest > -lowest, highest, lowest)
    unit = _divide(groups, peak)
    best_scale, best_gain = torch.zeros_like(peak), torch.zeros_like(peak)
    for level in _PEAK_LEVELS:
        # For fixed codes q, the best scale is w·q / q·q, and it removes (w·q)² / q·q of the error.
        codes = (unit * level).round_().clamp_(-8, 7)
        overlap = (unit * codes).sum(0)
        scale = overlap / codes.square_().sum(0).clamp_(min=1)
        gain = scale * overlap
        best_scale = torch.where(gain > best_gain, scale, best_scale)
        best_gain = torch.maximum(gain, best_gain)
    return best_scale * peak


def _divide(values: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    return values / torch.where(scale == 0, 1, scale)
