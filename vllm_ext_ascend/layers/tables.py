"""Dense embeddings and output layers, held as rotated int8 under the `weights` setting.

They load in 16 bits and are rounded afterwards, since many loaders tie, compare or copy them.
"""

from typing import Any

import torch
from torch import nn
from vllm.config import ModelConfig
from vllm.model_executor.layers.quantization.base_config import QuantizeMethodBase
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    UnquantizedEmbeddingMethod,
    VocabParallelEmbedding,
)

from vllm_ext_ascend import kernels
from vllm_ext_ascend.kernels.base import Operands
from vllm_ext_ascend.kernels.rotating import shared_rotation, times_blocks
from vllm_ext_ascend.layers import dense, parameters
from vllm_ext_ascend.layers.report import report
from vllm_ext_ascend.planning import roles
from vllm_ext_ascend.planning.options import Options
from vllm_ext_ascend.weights.conversion import converted
from vllm_ext_ascend.weights.scheme import Scheme
from vllm_ext_ascend.weights.weight import QuantizedWeight


def round_after_loading(
    model: nn.Module, options: Options, config: ModelConfig, read_by_rows: bool
) -> None:
    """A draft head reads rows of the output layer, which no kernel may then repack."""
    kind, vocabulary = config.hf_text_config.model_type, config.get_vocab_size()
    wide_logits = config.runner_type == "generate" and config.head_dtype != config.dtype
    tables: list[Any] = [
        layer
        for layer in model.modules()
        if isinstance(layer, VocabParallelEmbedding)
        and isinstance(layer.quant_method, UnquantizedEmbeddingMethod)
        and roles.is_rounded_table(kind, layer.org_vocab_size, vocabulary)
    ]
    for layer in () if wide_logits else tables:
        layer.quant_method = _Loading(model, options, read_by_rows)


class _Loading(UnquantizedEmbeddingMethod):
    """Only once all weights have arrived does vLLM know which tables are tied."""

    def __init__(self, model: nn.Module, options: Options, read_by_rows: bool) -> None:
        self._model, self._options, self._read_by_rows = model, options, read_by_rows

    def process_weights_after_loading(self, layer: Any) -> None:
        tied: list[Any] = [
            x for x in self._model.modules() if x._parameters.get("weight") is layer.weight
        ]
        alone = all(isinstance(each, ParallelLMHead) for each in tied) and not self._read_by_rows
        method = (RoundedHeadMethod if alone else RoundedTableMethod)(self._options, layer.weight)
        method.process_weights_after_loading(layer)
        for each in tied:
            each._parameters.update(
                {name: layer._parameters[name] for name in ("weight", *method.names)}
            )
            each.quant_method, each.use_fused_embedding = method, False


class RoundedHeadMethod(QuantizeMethodBase):
    """An output layer of its own is a linear layer like the others."""

    def __init__(self, options: Options, weight: torch.Tensor) -> None:
        self._dtype, (rows, columns) = weight.dtype, weight.shape
        self._scheme = self._choose_scheme(options, rows, columns)

    def create_weights(self, *_: Any, **__: Any) -> None:
        """The dense method has made them."""

    def process_weights_after_loading(self, layer: Any) -> None:
        if not layer.weight.is_floating_point():  # It is tied to one that came first.
            return
        name = "lm_head" if isinstance(layer, ParallelLMHead) else "embed_tokens"
        operands = self._prepare(converted(layer.weight.data, self._scheme, self._dtype))
        report(name, dense.STORED, self._kernel, operands, layer.weight.numel(), self._scheme)
        self.names = [f"operand_{index}" for index in range(len(operands))]
        for each, operand in zip(["weight", *self.names[1:]], operands, strict=True):
            parameters.keep(layer, each, operand)
        parameters.withhold(layer, "weight", name, layer.embedding_dim)

    def apply(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        return kernels.matmul(self._kernel, x, [getattr(layer, name) for name in self.names], bias)

    def _choose_scheme(self, options: Options, rows: int, columns: int) -> Scheme:
        return options.linear(None, rows, columns, self._dtype)

    def _prepare(self, held: QuantizedWeight) -> Operands:
        self._kernel = kernels.select(kernels.Matmul.of(held, self._dtype), held.codes.device)
        return self._kernel.prepare(held)


class RoundedTableMethod(RoundedHeadMethod):
    """Its rows stay as lookups read them, so its kernel is one that repacks nothing."""

    def embedding(self, layer: Any, ids: torch.Tensor) -> torch.Tensor:
        rows = self._table(layer).lookup(ids, self._dtype)
        return rows if self._rotation is None else times_blocks(rows, self._rotation.T)

    def apply(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        x = x if self._rotation is None else times_blocks(x, self._rotation)
        return kernels.matmul(self._kernel, x, self._kernel.prepare(self._table(layer)), bias)

    def _choose_scheme(self, options: Options, rows: int, columns: int) -> Scheme:
        return options.rounded_table(rows, columns, self._dtype)

    def _prepare(self, held: QuantizedWeight) -> Operands:
        scheme, device, self._unrotated = held.scheme, held.codes.device, held.scheme.unrotated
        self._rotation = shared_rotation(scheme, self._dtype, device) if scheme.rotation else None
        matmul = kernels.Matmul.of(held.under(self._unrotated), self._dtype)
        self._kernel = kernels.select(matmul, device, repack=False)
        return [held.codes, held.scales]

    def _table(self, layer: Any) -> QuantizedWeight:
        return QuantizedWeight(self._unrotated, layer.operand_0, layer.operand_1)
