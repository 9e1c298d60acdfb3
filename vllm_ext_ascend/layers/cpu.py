"""Speed up the parts of a quantized model that stay dense, where a CPU emulates their dtype."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from vllm.forward_context import get_forward_context, is_forward_context_available
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    UnquantizedEmbeddingMethod,
)

from vllm_ext_ascend.kernels.cpu import dense
from vllm_ext_ascend.layers.config import ExtAscendConfig


class DenseHeadMethod(UnquantizedEmbeddingMethod):
    def process_weights_after_loading(self, layer: Any) -> None:
        layer.cpu_linear = dense.DenseLinear(layer.weight)


def take_dense_heads(model: nn.Module) -> None:
    layer: Any
    for layer in model.modules():
        method = layer.quant_method if isinstance(layer, ParallelLMHead) else None
        if type(method) is UnquantizedEmbeddingMethod and dense.is_faster(layer.weight):
            layer.quant_method = DenseHeadMethod()


def convolve(
    original: Callable[..., torch.Tensor],
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    *args: Any,
    **kwargs: Any,
) -> torch.Tensor:
    """A gated delta net's convolution runs in the dtype of its weight, and rounds the result."""
    layers = (
        get_forward_context().no_compile_layers.values() if is_forward_context_available() else ()
    )
    if any(isinstance(getattr(layer, "quant_config", None), ExtAscendConfig) for layer in layers):
        weight, bias = weight.float(), None if bias is None else bias.float()
    return original(x, weight, bias, *args, **kwargs)
