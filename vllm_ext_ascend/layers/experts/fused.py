"""Hand a layer of experts to one of vLLM's fused kernels, and check what that kernel computes."""

import math
from abc import ABC, abstractmethod
from typing import Any

import torch
from vllm.config import get_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.fused_moe import modular_kernel
from vllm.model_executor.layers.fused_moe.prepare_finalize.no_dp_ep import (
    MoEPrepareAndFinalizeNoDPEPModular,
)

from vllm_ext_ascend.errors import InputError
from vllm_ext_ascend.kernels.check import describe
from vllm_ext_ascend.layers import parameters
from vllm_ext_ascend.layers.experts.method import LoadsExpertWeights
from vllm_ext_ascend.layers.experts.weights import DOWN, UP
from vllm_ext_ascend.layers.report import report_experts
from vllm_ext_ascend.weights.scheme import Inputs
from vllm_ext_ascend.weights.weight import QuantizedWeight

_TOKENS = (1, 17, 300)
# The error of a result, relative to its norm. Rounding explains a fifth of each.
_EXACT_LIMIT, _INT8_LIMIT = 0.04, 0.12
_PASSED: set[tuple[object, ...]] = set()
# By the index of a rank's own expert.
_Samples = dict[int, tuple[torch.Tensor, torch.Tensor]]


class FusedExperts(LoadsExpertWeights, ABC):
    """`backend` names the kernel, and `way_out` is what to do if it fails its check."""

    backend: str
    way_out: str
    moe_kernel: Any

    @abstractmethod
    def hand_over(self, layer: Any, loaded: dict[str, QuantizedWeight]) -> None:
        """Give the layer the kernel's tensors, and make `moe_kernel`."""

    def process_weights_after_loading(self, layer: Any) -> None:
        loaded = {prefix: self.weights.loaded(layer, prefix) for prefix in (UP, DOWN)}
        for prefix, module in self.weights.modules.items():
            parameters.keep_operands(layer, module, [], prefix)
        up, down = loaded.values()
        kind = self.backend, up.scheme, down.scheme, down.codes.shape, layer.activation
        # Decoded first, since a kernel may repack them in place.
        some = () if kind in _PASSED else {0, len(up.codes) // 2, len(up.codes) - 1}
        samples = {index: (up[index].dequantize(), down[index].dequantize()) for index in some}
        self.hand_over(layer, loaded)
        if samples and _can_run_alone(self.moe_kernel):
            limit = _INT8_LIMIT if up.scheme.inputs is Inputs.INT8 else _EXACT_LIMIT
            if problem := self._problem(layer, samples, limit):
                raise InputError(
                    f"vLLM's {self.backend} kernel failed its check for the experts of "
                    f"{self.weights.name} ({problem}); {self.way_out}"
                )
        _PASSED.add(kind)
        report_experts(self.weights.name, self.weights.stored(UP), up.scheme, self.backend)

    def _problem(self, layer: Any, samples: _Samples, limit: float) -> str | None:
        # With no dispatch between ranks, each can check its own share.
        alone = MoEPrepareAndFinalizeNoDPEPModular()
        kernel = modular_kernel.FusedMoEKernel(alone, self.moe_kernel.fused_experts)
        for tokens in sorted({min(count, self.moe.max_num_tokens) for count in _TOKENS}):
            try:
                with torch.no_grad(), set_forward_context(None, get_current_vllm_config()):
                    error = _error(kernel, layer, samples, tokens)
            except Exception as cause:  # Compilers and vendor libraries raise all kinds.
                return describe(cause)
            if not math.isfinite(error) or error > limit:
                return f"its error is {error:.2g} at {tokens} tokens, and rounding explains {limit}"
        return None


def _can_run_alone(kernel: Any) -> bool:
    """Not one that has its own routing or map of experts, or takes a dispatch's sorted inputs."""
    experts, batched = kernel.fused_experts, modular_kernel.FusedMoEActivationFormat.BatchedExperts
    own = kernel.is_monolithic or getattr(experts, "consumes_expert_mask", False)
    return not own and experts.activation_format() != batched


def _error(kernel: Any, layer: Any, samples: _Samples, tokens: int) -> float:
    """Each token takes as many of the samples as it can, and other experts with no weight."""
    device, count = layer.w2_weight.device, layer.global_num_experts
    # Its own generator, so that a seeded program gives the same results as with no check.
    draw: dict[str, Any] = {"generator": torch.Generator().manual_seed(0), "device": "cpu"}
    places = list(range(count)) if layer.expert_map is None else layer.expert_map.tolist()
    shares = torch.rand(tokens, count, dtype=torch.float32, **draw)
    shares[:, [places.index(index) for index in samples]] += 2
    shares, ids = shares.to(device).topk(kernel.moe_config.experts_per_token)
    shares = (shares - 1.5).clamp(0)
    x = torch.randn(tokens, samples[0][0].shape[1], dtype=torch.float32, **draw)
    x = x.to(device, layer.params_dtype)
    expected = torch.zeros_like(x, dtype=torch.float32)
    for index, (up, down) in samples.items():
        inner = expected.new_empty((tokens, down.shape[1]))
        kernel.fused_experts.activation(layer.activation, inner, x.float() @ up.T)
        expected += (shares * (ids == places.index(index))).sum(1, keepdim=True) * (inner @ down.T)
    found = kernel.apply(
        *(x, layer.w13_weight, layer.w2_weight, shares, ids.int()),
        *(layer.activation, count, layer.expert_map),
        apply_router_weight_on_input=False,
    )
    # Dummy weights may give next to nothing, which the dtype cannot hold.
    least = torch.finfo(x.dtype).tiny * math.sqrt(x.numel())
    return float((found.float() - expected).norm() / expected.norm().clamp(least))
