"""Plain torch modules on `fp8_int4` weights, for Transformers' models. They need no vLLM."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from vllm_ext_ascend import ops
from vllm_ext_ascend.errors import InputError
from vllm_ext_ascend.files.loading import RESTORE


class Quantized(nn.Module):
    """Takes, and saves, the checkpoint's tensors. A cast changes only the dtype of the results."""

    weight: torch.Tensor
    weight_scale: torch.Tensor

    def __init__(self, dense: Any, weight: torch.Tensor, scale: torch.Tensor) -> None:
        super().__init__()
        self.dtype, self.int4 = dense.weight.dtype, weight.dtype == torch.uint8
        self._one_scale = not scale.ndim
        self.register_buffer("weight", weight)
        self.register_buffer("weight_scale", scale)
        if not weight.is_meta:  # Or else the loader expects the shapes in the file.
            self.settle()

    def settle(self) -> None:
        """Call this after assigning a checkpoint's tensors to the buffers."""
        self.weight, self.weight_scale = _operands(self.weight, self.weight_scale)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        self.dtype = fn(torch.empty(0, dtype=self.dtype)).dtype
        self.weight_scale = self.weight_scale.view(torch.int16)  # Casts pass integers by.
        try:
            return super()._apply(fn, recurse)
        finally:
            self.weight_scale = self.weight_scale.view(torch.bfloat16)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if not self.int4:  # Most NPUs have no float8 type.
            codes = self.weight if self.weight.is_meta else self.weight.cpu()
            destination[f"{prefix}weight"] = codes.view(torch.float8_e4m3fn)
        if self._one_scale:
            destination[f"{prefix}weight_scale"] = self.weight_scale.flatten()[0].clone()

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *others: Any) -> None:
        weight, scale = f"{prefix}weight", f"{prefix}weight_scale"
        if weight in state_dict and scale in state_dict:
            state_dict[weight], state_dict[scale] = _operands(state_dict[weight], state_dict[scale])
        super()._load_from_state_dict(state_dict, prefix, *others)


class QuantizedLinear(Quantized):
    def __init__(self, dense: nn.Linear, weight: torch.Tensor, scale: torch.Tensor) -> None:
        super().__init__(dense, weight, scale)
        self.in_features, self.out_features = dense.in_features, dense.out_features
        self.bias = dense.bias

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return ops.linear(x, self.weight, self.weight_scale, self.bias, int4=self.int4)


class QuantizedEmbedding(Quantized):
    def __init__(self, dense: nn.Embedding, weight: torch.Tensor, scale: torch.Tensor) -> None:
        super().__init__(dense, weight, scale)
        self.num_embeddings, self.embedding_dim = dense.num_embeddings, dense.embedding_dim
        self.padding_idx = dense.padding_idx

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return ops.embedding(ids, self.weight, self.weight_scale, self.dtype)


class TiedHead(nn.Module):
    """An output layer that multiplies by the embedding's table, and holds no weight of its own."""

    def __init__(self, dense: nn.Linear, table: Quantized) -> None:
        super().__init__()
        self.in_features, self.out_features = dense.in_features, dense.out_features
        self.bias = dense.bias
        self._table = (table,)  # In a tuple it is no submodule, and is saved only once.

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "weight" or value is not self.weight:  # Tying it again changes nothing.
            super().__setattr__(name, value)

    @property
    def weight(self) -> torch.Tensor:
        return self._table[0].weight

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return ops.linear(x, self.weight, self._table[0].weight_scale, self.bias, int4=False)


def quantized(name: str, dense: nn.Module, weight: torch.Tensor, scale: torch.Tensor) -> Quantized:
    """Return the module that takes the place of `dense`, with a checkpoint's tensors."""
    if isinstance(dense, nn.Embedding) and weight.dtype != torch.uint8:
        return QuantizedEmbedding(dense, weight, scale)
    if isinstance(dense, nn.Linear):
        return QuantizedLinear(dense, weight, scale)
    raise InputError(f"{name}.weight cannot be quantized in a {type(dense).__name__}; {RESTORE}")


def _operands(weight: torch.Tensor, scale: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    scale = scale.bfloat16()
    return weight.view(torch.uint8), scale if scale.ndim else scale.repeat(len(weight), 1)
