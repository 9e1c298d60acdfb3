"""What vllm-ascend asks of a quantization config that vLLM does not."""

from typing import Any

from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.quantization.base_config import QuantizeMethodBase
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.platforms import current_platform

from vllm_ext_ascend.ops import npu


def on_ascend() -> bool:
    return current_platform.device_name == "npu"


def dense_method(layer: Any, **expert_options: Any) -> QuantizeMethodBase | None:
    """Return the method that the layer would take with no quantization config.

    Given a config, Ascend's layers do not fall back to their own methods, which lay the weights
    out for the chip and, for experts, are the only ones that run on it.
    """
    if isinstance(layer, LinearBase):
        from vllm_ascend.ops.linear import AscendUnquantizedLinearMethod

        return AscendUnquantizedLinearMethod()
    if isinstance(layer, RoutedExperts) and npu.chip() == "310P":
        from vllm_ascend._310p.fused_moe.fused_moe import AscendUnquantizedFusedMoEMethod310

        return AscendUnquantizedFusedMoEMethod310(layer.moe_config)
    if isinstance(layer, RoutedExperts):
        from vllm_ascend.ops.fused_moe.routed_experts import AscendUnquantizedFusedMoEMethod

        return AscendUnquantizedFusedMoEMethod(layer.moe_config, **expert_options)
    if isinstance(layer, VocabParallelEmbedding) and npu.chip() == "310P":
        from vllm_ascend._310p.ops import vocab_parallel_embedding

        return vocab_parallel_embedding.AscendUnquantizedEmbeddingMethod310()
    return None
