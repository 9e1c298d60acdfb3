"""Rotate a slice of each head rightly on a CPU, as latent attention asks.

vLLM's C++ kernel assumes that heads are adjacent in memory, and is wrong from the second position.
"""

import functools
from typing import Any

import torch


def after_init(rope: Any) -> None:
    if rope._forward_method == rope.forward_cpu:
        rope._forward_method = functools.partial(_forward, rope)


def _forward(
    rope: Any, positions: torch.Tensor, query: torch.Tensor, key: torch.Tensor | None = None
) -> Any:
    apart = any(
        x is not None and x.ndim == 3 and x.stride(1) != rope.head_size for x in (query, key)
    )
    return (rope.forward_native if apart else rope.forward_cpu)(positions, query, key)
