"""An embedding table in FP8 or int8, and output layers that are tied to it or stored as linears."""

from dataclasses import replace
from typing import Any

import torch
from torch import nn
from vllm.model_executor.layers.quantization.base_config import QuantizeMethodBase
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    VocabParallelEmbedding,
)

from vllm_ext_ascend import kernels
from vllm_ext_ascend.errors import InputError
from vllm_ext_ascend.files.loading import RESTORE
from vllm_ext_ascend.layers import parameters
from vllm_ext_ascend.layers.config import ExtAscendConfig
from vllm_ext_ascend.layers.linear import QuantizedLinearMethod
from vllm_ext_ascend.layers.report import report
from vllm_ext_ascend.weights.conversion import converted
from vllm_ext_ascend.weights.layout import StoredModule
from vllm_ext_ascend.weights.scheme import FP8, INT8
from vllm_ext_ascend.weights.weight import QuantizedWeight


class QuantizedEmbeddingMethod(QuantizeMethodBase):
    """Lookups read the stored layout, so a head that `scores` with it takes a kernel that does.

    Such a table is a linear layer too, and on Ascend becomes int8 wherever the others do.
    """

    def __init__(
        self, config: ExtAscendConfig, module: StoredModule, dtype: torch.dtype, scores: bool
    ) -> None:
        self.layout, self.options = config.layout, config.options
        self.module, self.dtype, self.scores = module, dtype, scores
        self._inputs = self.options.table(module.scheme, dtype).inputs

    def create_weights(self, layer: Any, *_: Any, **__: Any) -> None:
        parameters.add_parameters(layer, self.module, layer.weight.shape, _load)

    def process_weights_after_loading(self, layer: Any) -> None:
        if self.scores:
            stored = self.module.scheme
            table = converted(_table(layer), self.options.table(stored, self.dtype), self.dtype)
            # In place, since tied layers share the parameters.
            layer.weight.data, layer.weight_scale.data = table.codes, table.scales
            held = table.codes, table.scales
            report("lm_head", str(stored), self._kernel(table), held, table.codes.numel())

    def embedding(self, layer: Any, ids: torch.Tensor) -> torch.Tensor:
        return _table(layer).lookup(ids, self.dtype)

    def apply(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        table = _table(layer)
        kernel = self._kernel(table, x.dtype)
        return kernels.matmul(kernel, x, kernel.prepare(table), bias)

    def _kernel(self, table: QuantizedWeight, dtype: torch.dtype | None = None) -> kernels.Kernel:
        scheme = replace(table.scheme, inputs=self._inputs)
        matmul = kernels.Matmul.of(table.under(scheme), dtype or self.dtype)
        return kernels.select(matmul, table.codes.device, repack=False)


def _table(layer: Any) -> QuantizedWeight:
    scheme = INT8 if layer.weight.dtype == torch.int8 else FP8
    return QuantizedWeight(scheme, layer.weight, layer.weight_scale)


def _load(layer: Any, param: Any, loaded_weight: torch.Tensor) -> None:
    method = layer.quant_method
    tensor = method.layout.convert(method.module, param.leaf, loaded_weight)
    layer.weight_loader(*parameters.destination(param, tensor, output_dim=0))


def compress_embeddings(model: nn.Module, config: ExtAscendConfig, tied_head: bool) -> None:
    """Convert a new model's tables in place, before they load.

    Models often build a table with no quantization config or no name, so `get_quant_method`
    cannot find it.
    """
    if config.layout is None:
        return
    tables: dict[str, Any] = {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, VocabParallelEmbedding)
    }
    for name, table in tables.items():
        stored = config.inventory.find(name)
        if stored is None or isinstance(table.quant_method, QuantizedEmbeddingMethod):
            continue
        rows, columns = table.org_vocab_size, table.embedding_dim
        held, dtype = len(table.weight), table.weight.dtype
        tied = [other for other in tables.values() if getattr(other, "weight", 0) is table.weight]
        if isinstance(table, ParallelLMHead) and len(tied) == 1:
            del table.weight
            table.output_size, table.prefix = rows, name
            table.quant_method = QuantizedLinearMethod(config.layout, [stored], config.options)
            table.quant_method.create_weights(table, columns, [held], columns, rows, dtype)
            continue
        if stored.scheme not in (FP8, INT8) or "weight" not in stored.leaves:
            config.inventory.unheld[stored.name] = stored
            continue
        if (stored.rows, stored.columns) != (rows, columns):
            raise InputError(
                f"{stored} holds {stored.rows} × {stored.columns} weights, but the model needs an "
                f"embedding of {rows} × {columns}; {RESTORE}"
            )
        method = QuantizedEmbeddingMethod(config, stored, dtype, scores=tied_head)
        method.create_weights(table)
        for layer in tied:
            layer.weight, layer.weight_scale = table.weight, table.weight_scale
            layer.quant_method = method
            layer.use_fused_embedding = False
