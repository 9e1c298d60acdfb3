"""Experts on this plugin's own kernels. The CPU takes this method, and the others build on it."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase

from vllm_ext_ascend.errors import InputError
from vllm_ext_ascend.kernels.dispatch import matmul_experts
from vllm_ext_ascend.layers.experts.weights import DOWN, UP, ExpertWeights, add_biases

# vLLM has these as constants of the activation that it calls `swigluoai`.
OAI_ALPHA, OAI_LIMIT = 1.702, 7.0
_ACTIVATIONS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
    "relu2": lambda x: functional.relu(x).square(),
    "swigluoai": lambda x: x.clamp_(max=OAI_LIMIT) * torch.sigmoid(OAI_ALPHA * x),
}


class LoadsExpertWeights:
    """Comes first among the bases of a method for experts."""

    weights: ExpertWeights
    moe: Any

    def create_weights(
        self,
        layer: Any,
        num_experts: int,
        hidden_size: int,
        intermediate_size_per_partition: int,
        params_dtype: torch.dtype,
        **_: Any,
    ) -> None:
        sizes = num_experts, hidden_size, intermediate_size_per_partition
        self.weights.create(layer, *sizes, params_dtype)
        if layer.moe_config.has_bias:
            add_biases(layer, *sizes, params_dtype)


class KernelExpertsMethod(LoadsExpertWeights, FusedMoEMethodBase):
    def __init__(self, weights: ExpertWeights, moe: Any) -> None:
        super().__init__(moe)
        self.weights = weights
        name = moe.activation.value.removesuffix("_no_mul")
        if name not in _ACTIVATIONS or moe.swiglu_limit:
            raise InputError(
                f"{weights.name} has a clamped or unusual activation ({name}), which quantized "
                "experts on a CPU lack; serve the dense model"
            )
        self._activation, self._shifts_up = _ACTIVATIONS[name], name == "swigluoai"

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        """It has no use for vLLM's modular kernels."""

    def process_weights_after_loading(self, layer: Any) -> None:
        self.weights.prepare(layer)

    def apply(
        self,
        layer: Any,
        x: torch.Tensor,
        topk_weights: torch.Tensor,
        topk_ids: torch.Tensor,
        **_: Any,
    ) -> torch.Tensor:
        ids = topk_ids.long()
        if layer.expert_map is not None:  # Another rank's expert is -1.
            ids = layer.expert_map[ids].long()
        shares = topk_weights.unsqueeze(-1)
        if layer.apply_router_weight_on_input:
            x, shares = (x.unsqueeze(1) * shares).to(x.dtype), torch.ones_like(shares)
        inner = self._multiply(layer, UP, x.contiguous(), ids)
        if self.moe.is_act_and_mul:
            gate, up = inner.chunk(2, dim=-1)
            up = up.clamp(-OAI_LIMIT, OAI_LIMIT) + 1 if self._shifts_up else up
            inner = self._activation(gate).mul_(up)
        else:
            inner = self._activation(inner)
        return (self._multiply(layer, DOWN, inner, ids) * shares).sum(1).to(x.dtype)

    def _multiply(
        self, layer: Any, prefix: str, x: torch.Tensor, ids: torch.Tensor
    ) -> torch.Tensor:
        kernel, operands = self.weights.prepared(layer, prefix)
        out = matmul_experts(kernel, x, ids, operands)
        if not self.moe.has_bias:
            return out
        return out + getattr(layer, f"{prefix}bias")[ids] * (ids >= 0).unsqueeze(-1)
