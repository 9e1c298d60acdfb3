"""Experts on Ascend: vllm-ascend routes the tokens, and the grouped kernel multiplies."""

from typing import Any

import torch
from vllm_ascend.quantization.method_adapters import AscendFusedMoEMethod
from vllm_ascend.quantization.methods import get_scheme_class

from vllm_ext_ascend import settings
from vllm_ext_ascend.errors import InputError
from vllm_ext_ascend.kernels.ascend.chips import chip
from vllm_ext_ascend.kernels.ascend.grouped import Grouped
from vllm_ext_ascend.layers.experts.method import LoadsExpertWeights
from vllm_ext_ascend.layers.experts.weights import DOWN, UP, ExpertWeights
from vllm_ext_ascend.weights.scheme import W8A8


class _Scheme(get_scheme_class("W4A16", "moe")):  # type: ignore[misc]
    """As for W4A16, tokens travel in 16 bits whatever the weights are."""

    def __init__(self, weights: ExpertWeights) -> None:
        self._weights = weights
        self.dynamic_eplb = False

    def apply_gmm1(self, mlp_compute_input: Any) -> torch.Tensor:
        return self._multiply(UP, mlp_compute_input.hidden_states, mlp_compute_input)

    def apply_gmm2(
        self, mlp_compute_input: Any, hidden_states: torch.Tensor, _: Any
    ) -> torch.Tensor:
        return self._multiply(DOWN, hidden_states, mlp_compute_input)

    def _multiply(self, prefix: str, x: torch.Tensor, step: Any) -> torch.Tensor:
        kernel, operands = self._weights.prepared(step.layer, prefix)
        return kernel.apply_sorted(x, operands, step.group_list, counted=step.group_list_type == 1)


class AscendExpertsMethod(LoadsExpertWeights, AscendFusedMoEMethod):
    def __init__(self, weights: ExpertWeights, moe: Any, **options: Any) -> None:
        super().__init__(_Scheme(weights), moe, **options)
        self.weights = weights
        for prefix in (UP, DOWN):
            scheme = weights.scheme(prefix, moe).unrotated
            if (chip() == "310P" and scheme != W8A8) or (chip(), scheme.group) == ("950", 16):
                raise InputError(
                    f"the experts of {weights.name} are {scheme}, for which the {chip()} has no "
                    f"expert kernel; {settings.ASK_FOR_INT8}"
                )

    def process_weights_after_loading(self, layer: Any) -> None:
        self.weights.prepare(layer)
        for prefix, module in self.weights.modules.items():
            # The portable kernel reads the routing on the host, which a graph cannot.
            kernel, _ = self.weights.prepared(layer, prefix)
            if not isinstance(getattr(kernel, "inner", kernel), Grouped):
                raise InputError(
                    f"no grouped kernel takes {module} or passed its check; keep the experts "
                    "dense, and report what `vllm-ext-ascend doctor --json` prints"
                )
