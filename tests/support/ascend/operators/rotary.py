"""Rotary embeddings."""

import torch

from tests.support.ascend.operators.named import operator
from tests.support.npu_double import require


def rotate(x, cos, sin, neox):
    """In place, on the first columns of tokens x heads x width."""
    part, cos, sin = x[..., : 2 * cos.shape[-1]], cos[:, None].float(), sin[:, None].float()
    first, second = part.chunk(2, -1) if neox else (part[..., 0::2], part[..., 1::2])
    turned = first * cos - second * sin, second * cos + first * sin
    first[:], second[:] = turned


def triton_rope(q, _q, k, _k, cos, _cos, sin, _sin, table, _table, positions, *_, **options):
    """vllm-ascend's `_triton_rope`, whose loop over tokens would take most of every test's time."""
    if options["USE_COS_SIN"]:
        cos, sin = table[positions].chunk(2, -1)
    for x in (q, k):
        rotate(x, cos, sin, options["IS_NEOX_STYLE"])


@operator
def npu_rotary_mul(self, r1, r2, rotary_mode, **_):
    require(rotary_mode in ("half", "interleave"), "rotary_mode must be half or interleave")
    if rotary_mode == "interleave":
        turned = torch.stack([-self[..., 1::2], self[..., 0::2]], -1).flatten(-2)
        return (self.float() * r1 + turned.float() * r2).to(self.dtype)
    first, second = self.float().chunk(2, -1)
    return (self * r1.float() + torch.cat([-second, first], -1) * r2.float()).to(self.dtype)


@operator
def npu_apply_rotary_pos_emb(query, key, cos, sin, rotary_mode, **_):
    return tuple(npu_rotary_mul(x, cos, sin, rotary_mode) for x in (query, key))
