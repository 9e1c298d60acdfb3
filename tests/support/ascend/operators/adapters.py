"""vllm-ascend's own kernels for LoRA. A token whose index is negative has no adapter."""

import torch

from tests.support.npu_double import HALF, require


def _each_by_its_own(x, weights, indices):
    require(weights.dtype in HALF and len(indices) == len(x), "16-bit weights, an index a token")
    return torch.einsum("tk,tnk->tn", x.float(), weights.flatten(0, -3)[indices].float())


def bgmv_shrink(x, weights, indices, y, scale):
    y.copy_((_each_by_its_own(x, weights, indices) * scale).where(indices[:, None] >= 0, y))


def bgmv_expand(x, weights, indices, y, start, size):
    y[:, start : start + size] += _each_by_its_own(x, weights, indices).where(
        indices[:, None] >= 0, 0
    )
    return y


KERNELS = (bgmv_shrink, bgmv_expand)
