"""vllm-ascend's int8 table of n-grams, for one that is stored in FP8."""

from typing import Any

import torch
from torch import nn
from vllm_ascend.models.qwen4_exp.ple_quant import AscendPLEQuantizedEmbeddingMethod

from vllm_ext_ascend.errors import InputError
from vllm_ext_ascend.layers.ngram_table import FACTOR
from vllm_ext_ascend.logs import logger
from vllm_ext_ascend.weights.ngram_tables import GROUP


class Int8TableMethod(AscendPLEQuantizedEmbeddingMethod):
    """The stored scale may arrive after the shards, so it multiplies the rows that are read."""

    def __init__(self) -> None:
        super().__init__(mxfp8=False)

    def create_weights(self, layer: nn.Module, columns: int, *args: Any, **kwargs: Any) -> None:
        if columns % GROUP:
            raise InputError(
                f"the FP8 n-gram table has {columns} columns, but vllm-ascend takes multiples of "
                f"{GROUP}; use a checkpoint that has the table in BF16"
            )
        super().create_weights(layer, columns, *args, **kwargs)
        factor = nn.Parameter(torch.ones(1, dtype=torch.float32), requires_grad=False)
        layer.register_parameter(FACTOR, factor)
        logger.info("Layer ngram_embedding: FP8 rounded to int8 in groups of %d", GROUP)

    def dequantize(
        self, layer: nn.Module, embeddings: torch.Tensor, output_dtype: torch.dtype
    ) -> torch.Tensor:
        return (embeddings * getattr(layer, FACTOR)).to(output_dtype)
