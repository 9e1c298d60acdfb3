"""Plain torch layers on compressed weights, for use without vLLM."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from vllm_ext_ascend import ops
from vllm_ext_ascend.weights.fp8_int4 import Kind


class Compressed(nn.Module):
    """Takes, and saves, the checkpoint's tensors. A cast changes only the dtype of the results."""

    weight: torch.Tensor
    weight_scale: torch.Tensor

    def __init__(self, kind: Kind, weight: torch.Tensor, scale: torch.Tensor) -> None:
        super().__init__()
        self.kind, self.dtype = kind, torch.get_default_dtype()
        self.register_buffer("weight", weight.view(torch.uint8))
        if kind is Kind.FP8:
            scale = scale.expand(len(weight), 1).contiguous()
        self.register_buffer("weight_scale", scale)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        self.dtype = fn(torch.empty(0, dtype=self.dtype)).dtype
        self.weight_scale = self.weight_scale.view(torch.int16)  # Casts pass integers by.
        try:
            return super()._apply(fn, recurse)
        finally:
            self.weight_scale = self.weight_scale.view(torch.bfloat16)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self.kind is not Kind.INT4:
            destination[f"{prefix}weight"] = self.weight.cpu().view(torch.float8_e4m3fn)
        if self.kind is Kind.FP8:
            destination[f"{prefix}weight_scale"] = self.weight_scale[0, 0].clone()

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *others: Any) -> None:
        weight, scale = f"{prefix}weight", f"{prefix}weight_scale"
        if weight in state_dict and scale in state_dict:
            held = Compressed(self.kind, state_dict[weight], state_dict[scale])
            state_dict[weight], state_dict[scale] = held.weight, held.weight_scale
        super()._load_from_state_dict(state_dict, prefix, *others)


class CompressedLinear(Compressed):
    def __init__(
        self, kind: Kind, weight: torch.Tensor, scale: torch.Tensor, bias: nn.Parameter | None
    ) -> None:
        super().__init__(kind, weight, scale)
        self.bias = bias

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return ops.linear(x, self.weight, self.weight_scale, self.bias, int4=self.kind is Kind.INT4)


class CompressedEmbedding(Compressed):
    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return ops.embedding(ids, self.weight, self.weight_scale, self.dtype)
