"""Rotated experts on a GPU. Humming fuses the activation with the second matmul's rotation."""

from dataclasses import replace
from typing import Any

from torch import nn
from vllm.model_executor.layers.quantization import humming as upstream

from vllm_ext_ascend.errors import InputError
from vllm_ext_ascend.kernels.cuda import humming
from vllm_ext_ascend.kernels.selection import SKIP_VARIABLE
from vllm_ext_ascend.layers.experts.fused import FusedExperts
from vllm_ext_ascend.layers.experts.weights import UP, ExpertWeights
from vllm_ext_ascend.weights.weight import QuantizedWeight


class HummingExpertsMethod(FusedExperts, upstream.HummingMoEMethod):
    backend = "Humming"
    way_out = f"start again with {SKIP_VARIABLE}='{humming.Humming.name}'"

    def __init__(self, weights: ExpertWeights, moe: Any) -> None:
        weight, inputs = humming.schemas(weights.matmul(UP, moe).scheme)
        # vLLM passes a matrix's own scale on, but does not list it among the schemes that it takes.
        listed = replace(weight, weight_scale_2_type=None)
        config = upstream.HummingLayerQuantizationConfig(
            listed, inputs, allow_input_schema_fallback=False
        )
        super().__init__(config, moe)
        self.weights = weights
        if self.experts_cls is None:
            raise InputError(f"Humming does not take the experts of {weights.name}; {self.way_out}")

    def hand_over(self, layer: Any, loaded: dict[str, QuantizedWeight]) -> None:
        self.humming_configs, layer.weight_schemas, layer.input_schemas = {}, {}, {}
        for prefix, weight in loaded.items():
            key = prefix.removesuffix("_")
            layer.weight_schemas[key], layer.input_schemas[key] = humming.schemas(weight.scheme)
            self.humming_configs[key], tensors = humming.repacked(weight, layer.params_dtype)
            for name, tensor in tensors.items():
                layer.register_parameter(prefix + name, nn.Parameter(tensor, requires_grad=False))
        # A reload ends by copying into the first tensors, and graphs hold the first kernel's locks.
        if self.moe_kernel is None:
            self.moe_quant_config = self.get_fused_moe_quant_config(layer)
            self.moe_kernel = upstream.make_humming_moe_kernel(
                self.moe_quant_config, self.moe, self.experts_cls, layer._expert_routing_tables()
            )
