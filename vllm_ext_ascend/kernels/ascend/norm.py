"""Add a residual and normalize the sum, by the operators that vllm-ascend's Gemma norm calls.

Its fusion passes look for exactly these. Each function returns the result and the sum.
"""

import torch
from torch import Tensor


def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    import torch_npu

    x, _, residual = torch_npu.npu_add_rms_norm(x, residual, weight, eps)
    return x, residual


def custom_add_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    x, _, residual = torch.ops._C_ascend.npu_add_rms_norm_bias(x, residual, weight, None, eps)
    return x, residual


def add_then_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    import torch_npu

    total = x + residual.to(x.dtype)
    return torch_npu.npu_rms_norm(total, weight, eps)[0], total.to(residual.dtype)
