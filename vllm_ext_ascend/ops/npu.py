"""Ascend's operators. This is the only module that imports `torch_npu`, and only when called."""

import torch


def rms_norm(x: torch.Tensor, gamma: torch.Tensor, eps: float) -> torch.Tensor:
    """Return `x / rms(x) * gamma`. `x` has two or more dimensions, and `gamma` its dtype."""
    import torch_npu

    return torch_npu.npu_rms_norm(x, gamma, eps)[0]


def add_rms_norm(
    x: torch.Tensor, residual: torch.Tensor, gamma: torch.Tensor, eps: float
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the `rms_norm` of `x + residual`, and that sum."""
    import torch_npu

    y, _, total = torch_npu.npu_add_rms_norm(x, residual, gamma, eps)
    return y, total
