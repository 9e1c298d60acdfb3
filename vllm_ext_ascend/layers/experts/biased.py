"""The steps on Ascend of gpt-oss's experts, whose biases and activation no int8 scheme takes."""

import functools
from typing import Any

import torch
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm_ascend.quantization.methods import AscendMoEScheme

from vllm_ext_ascend.kernels.ascend.grouped import add_biases
from vllm_ext_ascend.layers.experts.method import OAI_ALPHA, OAI_LIMIT


class _BiasedSteps(AscendMoEScheme):
    """A bias follows its matmul, so a rotation of the inputs leaves it as it is."""

    def supports_fused_activation(self, activation: MoEActivation) -> bool:
        """vllm-ascend's own step for it expects alternating rows, and takes several operators."""
        return bool(activation == MoEActivation.SWIGLUOAI)

    def apply_gmm1_act_quant(self, step: Any) -> Any:
        import torch_npu

        inner = torch_npu.npu_clipped_swiglu(
            self.apply_gmm1(step), alpha=OAI_ALPHA, limit=OAI_LIMIT, bias=1.0, interleaved=False
        )
        return self.apply_act_quant(step, inner)

    def apply_gmm1(self, step: Any) -> torch.Tensor:
        return _add(super().apply_gmm1(step), step.layer.w13_bias, step)

    def apply_gmm2(self, step: Any, *inputs: Any) -> torch.Tensor:
        return _add(super().apply_gmm2(step, *inputs), step.layer.w2_bias, step)


def _add(x: torch.Tensor, biases: torch.Tensor, step: Any) -> torch.Tensor:
    return add_biases(x, biases, step.group_list, counted=step.group_list_type == 1)


@functools.cache
def with_biases(scheme: type) -> type:
    return type(f"Biased{scheme.__name__.lstrip('_')}", (_BiasedSteps, scheme), {})
