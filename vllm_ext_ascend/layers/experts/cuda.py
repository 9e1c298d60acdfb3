"""Experts on a GPU: any layout, handed to vLLM's kernels as compressed-tensors."""

import math
from typing import Any

import torch
from compressed_tensors.quantization import QuantizationArgs
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe import (
    compressed_tensors_moe_wna16 as upstream,
)

from vllm_ext_ascend.errors import InputError
from vllm_ext_ascend.kernels.cuda.vllm_kernel import packed_tensors
from vllm_ext_ascend.layers import parameters
from vllm_ext_ascend.layers.experts.method import LoadsExpertWeights
from vllm_ext_ascend.layers.experts.weights import DOWN, UP, ExpertWeights
from vllm_ext_ascend.layers.report import report_experts
from vllm_ext_ascend.weights.layout import REQUANTIZE
from vllm_ext_ascend.weights.scheme import GROUPS, Scheme


class VllmExpertsMethod(LoadsExpertWeights, upstream.CompressedTensorsWNA16MoEMethod):
    """W8A8 experts keep their inputs in 16 bits here."""

    def __init__(self, weights: ExpertWeights, moe: Any) -> None:
        scheme, down = (weights.scheme(prefix, moe.in_dtype).weights for prefix in (UP, DOWN))
        if scheme != down:
            raise InputError(
                f"the experts of {weights.name} are {scheme} and {down}, but vLLM's kernels for "
                f"experts take one scheme; {REQUANTIZE}"
            )
        self.weights = weights
        for group in _groups(scheme, moe):
            arguments = QuantizationArgs(
                num_bits=scheme.bits,
                symmetric=not scheme.zero_points,
                strategy="group" if group else "channel",
                group_size=group,
            )
            try:
                super().__init__(arguments, None, moe)
                return
            except (AssertionError, NotImplementedError) as error:
                cause = error
        raise InputError(
            f"vLLM selects no kernel for the experts of {weights.name}, which are {scheme} with "
            f"{moe.intermediate_size_per_partition} columns on each rank; pass "
            f"--enable-expert-parallel or --moe-backend marlin, or {REQUANTIZE}"
        ) from cause

    def process_weights_after_loading(self, layer: Any) -> None:
        loaded = {prefix: self.weights.loaded(layer, prefix) for prefix in (UP, DOWN)}
        for prefix, module in self.weights.modules.items():
            parameters.keep_operands(layer, module, [], prefix)
        down = loaded[DOWN]
        with torch.device(down.codes.device):
            upstream.CompressedTensorsWNA16MoEMethod.create_weights(
                self, layer, len(down.codes), down.rows, down.columns, layer.params_dtype
            )
        for prefix, weight in loaded.items():
            for leaf, tensor in packed_tensors(weight).items():
                # A row's one scale and zero point are repeated for each group.
                getattr(layer, prefix + leaf).data.copy_(
                    tensor.mT if self.is_transposed else tensor
                )
        super().process_weights_after_loading(layer)
        backend = self.wna16_backend.name.capitalize()
        report_experts(self.weights.name, self.weights.stored(UP), loaded[UP].scheme, backend)


def _groups(scheme: Scheme, moe: Any) -> list[int | None]:
    """Only Marlin takes one scale a row, and vLLM may select another backend all the same."""
    if scheme.group:
        return [scheme.group]
    columns = math.gcd(moe.hidden_dim, moe.intermediate_size_per_partition)
    return [None, *(group for group in reversed(GROUPS) if columns % group == 0)]
