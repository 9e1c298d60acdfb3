"""Which method a layer gets: by its kind, its device, and whether the checkpoint quantizes it."""

from typing import TYPE_CHECKING, Any

from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization.base_config import QuantizeMethodBase
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.platforms import current_platform

from vllm_ext_ascend.kernels.ascend.chips import chip
from vllm_ext_ascend.layers import dense, quirks
from vllm_ext_ascend.layers.experts.method import KernelExpertsMethod
from vllm_ext_ascend.layers.experts.narrowed import narrowed
from vllm_ext_ascend.layers.experts.weights import ExpertWeights, RoundedExpertWeights
from vllm_ext_ascend.layers.linear import ExpandedLinearMethod, QuantizedLinearMethod
from vllm_ext_ascend.planning import roles
from vllm_ext_ascend.planning.options import Options

if TYPE_CHECKING:
    from vllm_ext_ascend.layers.config import ExtAscendConfig


def method_for(
    config: "ExtAscendConfig", layer: Any, prefix: str, ascend_options: dict[str, Any]
) -> QuantizeMethodBase | None:
    linear, layout, options = isinstance(layer, LinearBase), config.layout, config.options
    if linear and config.drafts_blocks and not roles.is_rounded_in_a_block_drafter(prefix):
        return _dense_method(options, layer, ascend_options)
    if linear and (method := stored_method(config, layer, prefix)):
        return method
    rounds = linear and options.int8_weights and not quirks.stays_dense(layer, prefix)
    if rounds and roles.is_rounded(prefix, layer.output_size):
        return dense.RoundedLinearMethod(prefix, options)
    if isinstance(layer, RoutedExperts):
        count = layer.moe_config.num_logical_experts
        if layout and (projections := config.inventory.find_experts(prefix, count)):
            projections = {name: quirks.as_loaded(each) for name, each in projections.items()}
            weights = ExpertWeights(layout, projections, options, layer.ckpt_down_proj_name)
            return _experts_method(narrowed(weights), layer, ascend_options)
        if options.int8_weights:
            return _experts_method(RoundedExpertWeights(prefix, options), layer, ascend_options)
    return _dense_method(options, layer, ascend_options)


def _dense_method(
    options: Options, layer: Any, ascend_options: dict[str, Any]
) -> QuantizeMethodBase | None:
    if options.on_ascend:
        return _ascends_dense_method(layer, ascend_options)
    return UnquantizedLinearMethod() if isinstance(layer, LinearBase) else None


def stored_method(config: "ExtAscendConfig", layer: Any, name: str) -> QuantizedLinearMethod | None:
    """Return the method for a linear layer, if it can hold quantized modules of that name."""
    if config.layout is None or quirks.stays_dense(layer, name):
        return None
    fusions = config.packed_modules_mapping | quirks.own_fusions(layer)
    parts = config.inventory.find_parts(name, fusions, quirks.keys_are_values())
    if not parts or quirks.needs_dense_tensors(parts):
        return None
    kind = ExpandedLinearMethod if name.endswith(".kv_b_proj") else QuantizedLinearMethod
    method = kind(config.layout, [*map(quirks.as_loaded, parts)], config.options)
    method.by_rows = quirks.reorders_rows(name)
    return method


def _experts_method(
    weights: ExpertWeights, layer: Any, ascend_options: dict[str, Any]
) -> QuantizeMethodBase:
    if weights.options.on_ascend:
        from vllm_ext_ascend.layers.experts.ascend import ascend_method

        return ascend_method(weights, layer.moe_config, ascend_options)
    if current_platform.is_cuda_alike():
        from vllm_ext_ascend.layers.experts.cuda import gpu_method

        return gpu_method(weights, layer)
    return KernelExpertsMethod(weights, layer.moe_config)


def _ascends_dense_method(layer: Any, expert_options: dict[str, Any]) -> QuantizeMethodBase | None:
    """Return the method that the layer would take with no quantization config.

    Given a config, Ascend's layers do not fall back to their own methods, which lay the weights
    out for the chip and, for experts, are the only ones that run on it.
    """
    if isinstance(layer, LinearBase):
        from vllm_ascend.ops.linear import AscendUnquantizedLinearMethod

        return AscendUnquantizedLinearMethod()
    if isinstance(layer, RoutedExperts) and chip() == "310P":
        from vllm_ascend._310p.fused_moe.fused_moe import AscendUnquantizedFusedMoEMethod310

        return AscendUnquantizedFusedMoEMethod310(layer.moe_config)
    if isinstance(layer, RoutedExperts):
        from vllm_ascend.ops.fused_moe.routed_experts import AscendUnquantizedFusedMoEMethod

        return AscendUnquantizedFusedMoEMethod(layer.moe_config, **expert_options)
    if isinstance(layer, VocabParallelEmbedding) and chip() == "310P":
        from vllm_ascend._310p.ops import vocab_parallel_embedding

        return vocab_parallel_embedding.AscendUnquantizedEmbeddingMethod310()
    return None
