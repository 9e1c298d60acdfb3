"""Experts on a GPU: rotated ones go to Humming, and others to vLLM's choice of kernel."""

import math
from dataclasses import replace
from typing import Any

import torch
from compressed_tensors.quantization import QuantizationArgs
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe import (
    compressed_tensors_moe_wna16 as upstream,
)

from vllm_ext_ascend.errors import InputError
from vllm_ext_ascend.kernels.base import HALVES
from vllm_ext_ascend.kernels.cuda import humming
from vllm_ext_ascend.kernels.cuda.vllm_kernel import packed_tensors
from vllm_ext_ascend.kernels.selection import SKIP_VARIABLE, is_skipped
from vllm_ext_ascend.layers.experts.fused import FusedExperts
from vllm_ext_ascend.layers.experts.weights import DOWN, UP, ExpertWeights
from vllm_ext_ascend.layers.report import report_unrotated
from vllm_ext_ascend.weights.layout import REQUANTIZE
from vllm_ext_ascend.weights.scheme import GROUPS, Scheme
from vllm_ext_ascend.weights.weight import QuantizedWeight


def gpu_method(weights: ExpertWeights, layer: Any) -> Any:
    moe = layer.moe_config
    if moe.has_bias:
        raise InputError(
            f"the experts of {weights.name} have biases, which this plugin takes only on Ascend "
            'and CPUs; drop "weights" and --quantization, so that vLLM loads them'
        )
    schemes = [weights.matmul(prefix, moe).scheme for prefix in (UP, DOWN)]
    if any(scheme.rotation for scheme in schemes):
        if not (obstacle := _obstacle_to_humming(layer, *schemes)):
            from vllm_ext_ascend.layers.experts.humming import HummingExpertsMethod

            return HummingExpertsMethod(weights, moe)
        if weights.options.int4_experts:
            raise InputError(
                f'"weights": "int4" needs Humming on a GPU, but {obstacle}; change that, or pass '
                '"int8"'
            )
        report_unrotated(weights.name, obstacle)
    weights.options = replace(weights.options, rotates_experts=False)
    return VllmExpertsMethod(weights, moe)


def _obstacle_to_humming(layer: Any, up: Scheme, down: Scheme) -> str | None:
    moe, widest = layer.moe_config, max(up.rotation or 0, down.rotation or 0)
    unfit = up.unrotated != down.unrotated or up.group or up.zero_points or up.floating
    backend = moe.moe_backend
    obstacles = {
        f"humming-kernels {humming.OLDEST} or later is not installed": not humming.is_installed(),
        f"{SKIP_VARIABLE} names it": is_skipped(humming.Humming.name),
        f"--moe-backend is {backend}": backend not in ("auto", "humming"),
        "--enable-lora is on": moe.is_lora_enabled,
        "--enable-eplb is on": moe.moe_parallel_config.enable_eplb,
        "--dtype is float32": moe.in_dtype not in HALVES,
        "the model weights its experts' inputs": layer.apply_router_weight_on_input,
        f"it takes no experts in {up} and {down}": unfit or widest > humming.FUSED_ROTATION,
    }
    return next((obstacle for obstacle, stands in obstacles.items() if stands), None)


class VllmExpertsMethod(FusedExperts, upstream.CompressedTensorsWNA16MoEMethod):
    """Any integer layout, as compressed-tensors. W8A8 experts keep their inputs in 16 bits here."""

    way_out = "pass another --moe-backend, such as marlin or triton"

    def __init__(self, weights: ExpertWeights, moe: Any) -> None:
        up, down = (weights.matmul(prefix, moe).scheme.weights for prefix in (UP, DOWN))
        if (up.bits, up.zero_points) != (down.bits, down.zero_points):
            raise InputError(
                f"the experts of {weights.name} are {up} and {down}, but vLLM's kernels for "
                f"experts take one scheme; {REQUANTIZE}"
            )
        self.weights, cause = weights, None
        for group in _shared_groups(up, down, moe):
            arguments = QuantizationArgs(
                num_bits=up.bits,
                symmetric=not up.zero_points,
                strategy="group" if group else "channel",
                group_size=group,
            )
            try:
                super().__init__(arguments, None, moe)
                self.backend = self.wna16_backend.name.capitalize()
                return
            except (AssertionError, NotImplementedError) as error:
                cause = error
        raise InputError(
            f"vLLM selects no kernel for the experts of {weights.name}, which are {up} with "
            f"{moe.intermediate_size_per_partition} columns on each rank; pass "
            f"--enable-expert-parallel or --moe-backend marlin, or {REQUANTIZE}"
        ) from cause

    def hand_over(self, layer: Any, loaded: dict[str, QuantizedWeight]) -> None:
        stock, down = upstream.CompressedTensorsWNA16MoEMethod, loaded[DOWN]
        with torch.device(down.codes.device):
            stock.create_weights(
                self, layer, len(down.codes), down.rows, down.columns, layer.params_dtype
            )
        for prefix, weight in loaded.items():
            for leaf, tensor in packed_tensors(weight).items():
                target = getattr(layer, prefix + leaf).data
                target = target.mT if self.is_transposed else target
                # A wider group's scale and zero point are repeated, which changes no value.
                target.unflatten(-1, (tensor.shape[-1], -1)).copy_(tensor.unsqueeze(-1))
        stock.process_weights_after_loading(self, layer)


def _shared_groups(up: Scheme, down: Scheme, moe: Any) -> list[int | None]:
    """Return the groups that can express both matrices, widest first.

    Only Marlin takes one scale a row, and vLLM may select another backend all the same. In
    float16 that comes last, since it can overflow.
    """
    sizes = moe.hidden_dim, moe.intermediate_size_per_partition, up.group or 0, down.group or 0
    fitting = [group for group in reversed(GROUPS) if math.gcd(*sizes) % group == 0]
    if up.group or down.group:
        return [*fitting]
    return [*fitting, None] if moe.in_dtype == torch.float16 else [None, *fitting]
