"""The FP8 embedding table, and output layers that are tied to it."""

from typing import Any

import torch
from torch import nn
from vllm.model_executor.layers.quantization.base_config import QuantizeMethodBase
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    VocabParallelEmbedding,
)

from vllm_ext_ascend import ops
from vllm_ext_ascend.errors import InputError
from vllm_ext_ascend.layers.config import Fp8Int4Config
from vllm_ext_ascend.layers.linear import Fp8Int4LinearMethod
from vllm_ext_ascend.layers.parameters import add_parameter
from vllm_ext_ascend.weights.fp8_int4 import Kind


class Fp8EmbeddingMethod(QuantizeMethodBase):
    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype

    def create_weights(self, layer: Any, *_: Any, **__: Any) -> None:
        rows, columns = layer.weight.shape
        add_parameter(layer, "weight", (rows, columns), torch.uint8, split_columns=False)
        add_parameter(layer, "weight_scale", (rows, 1), torch.bfloat16, split_columns=False)

    def process_weights_after_loading(self, layer: Any) -> None:
        ops.backend_for(layer.weight.device).check(self.dtype)

    def embedding(self, layer: Any, ids: torch.Tensor) -> torch.Tensor:
        return ops.embedding(ids, layer.weight, layer.weight_scale, self.dtype)

    def apply(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        return ops.linear(x, layer.weight, layer.weight_scale, bias, int4=False)


def compress_embeddings(model: nn.Module, config: Fp8Int4Config) -> None:
    """Convert a new model's tables in place, before they load.

    Models often build a table with no quantization config or no name, so `get_quant_method`
    cannot find it.
    """
    tables: dict[str, Any] = {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, VocabParallelEmbedding)
    }
    for name, table in tables.items():
        stored = config.find(name)
        if stored is None or isinstance(table.quant_method, Fp8EmbeddingMethod):
            continue
        rows, columns = table.org_vocab_size, table.embedding_dim
        if isinstance(table, ParallelLMHead) and stored.kind is not Kind.FP8_EMBEDDING:
            # `quantize` leaves a head dense, but other tools may store it as a linear.
            table.output_size, table.quant_method = rows, Fp8Int4LinearMethod([stored])
            held, dtype = len(table.weight), table.weight.dtype
            table.quant_method.create_weights(table, columns, [held], columns, rows, dtype)
            continue
        if (stored.kind, stored.rows, stored.columns) != (Kind.FP8_EMBEDDING, rows, columns):
            raise InputError(
                f"{stored.name}.weight is an {stored.kind.value} of {stored.rows} × "
                f"{stored.columns}, but the model needs an FP8 embedding of {rows} × {columns}; "
                "use the config.json that belongs to these weights"
            )
        tied = [other for other in tables.values() if other.weight is table.weight]
        method = Fp8EmbeddingMethod(table.weight.dtype)
        method.create_weights(table)
        for layer in tied:
            layer.weight, layer.weight_scale = table.weight, table.weight_scale
            layer.quant_method = method
            layer.use_fused_embedding = False
