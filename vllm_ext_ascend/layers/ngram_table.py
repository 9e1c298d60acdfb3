"""Load Qwen4Exp's table of n-grams: each rank's own shards, and on Ascend FP8 ones as int8.

vllm-ascend reads the table from the host's memory with a kernel that takes no FP8 with one scale.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from vllm_ext_ascend.errors import InputError
from vllm_ext_ascend.files.loading import Weights, require_shape
from vllm_ext_ascend.layers.config import ExtAscendConfig
from vllm_ext_ascend.layers.inventory import same_layer
from vllm_ext_ascend.weights.conversion import converted
from vllm_ext_ascend.weights.layout import REDO
from vllm_ext_ascend.weights.ngram_tables import GROUP, SHARD
from vllm_ext_ascend.weights.scheme import FP8, INT8
from vllm_ext_ascend.weights.weight import QuantizedWeight

FACTOR = "factor"  # The parameter of an int8 table that holds the checkpoint's one scale.


def choose_method(
    original: Callable[..., Any], quant_config: Any, prefix: str, embedding_dtype: str | None = None
) -> Any:
    if not isinstance(quant_config, ExtAscendConfig):
        return original(quant_config, prefix, embedding_dtype)
    if not (quant_config.inventory.fp8_tables and quant_config.options.on_ascend):
        return original(None, prefix, embedding_dtype)  # It would warn of an unknown config.
    from vllm_ext_ascend.layers.ngram_int8 import Int8TableMethod

    return Int8TableMethod()


def own_shards(owner: Any) -> dict[int, int]:
    """Return the rows of each shard that this rank needs. `owner` has the table as a child."""
    table = owner.ngram_embedding
    rows, mine = table.org_vocab_size, table.shard_indices
    size = -(-rows // owner.split_ngram_parts)
    numbers = range(mine.org_vocab_start_index // size, -(-mine.org_vocab_end_index // size))
    return {number: min(size, rows - number * size) for number in numbers}


def for_this_rank(model: nn.Module, weights: Weights) -> Weights:
    owners = {path: each for path, each in model.named_modules() if is_owner(each)}
    for name, tensor in weights:
        found = (each for path, each in owners.items() if same_layer(path, name))
        if ".ngram_embedding." in name and (owner := next(found, None)) is not None:
            yield from _as_held(owner, name, tensor)
        else:
            yield name, tensor


def is_owner(module: nn.Module) -> bool:
    return hasattr(module, "ngram_embedding") and hasattr(module, "split_ngram_parts")


def _as_held(owner: Any, name: str, tensor: torch.Tensor) -> Weights:
    table, shard = owner.ngram_embedding, SHARD.fullmatch(name)
    factor = getattr(table, FACTOR, None)
    if name.endswith(".ngram_embedding.weight_scale"):
        if not 0 < float(tensor) < torch.inf:
            raise InputError(f"{name} is negative, zero or not finite; {REDO}")
        if factor is not None:
            name, tensor = name.removesuffix("weight_scale") + FACTOR, tensor.reshape(1)
    if not shard or int(shard[2]) >= owner.split_ngram_parts:
        yield name, tensor
    elif rows := own_shards(owner).get(int(shard[2])):
        require_shape(name, tensor.shape, (rows, table.embedding_dim))
        if factor is None:
            yield name, tensor
            return
        groups = tensor.view(torch.uint8).reshape(-1, GROUP).to(factor.device)
        source = QuantizedWeight(FP8, groups, factor.new_ones(1, 1).expand(len(groups), 1))
        held = converted(source, INT8, torch.float32)
        yield name, held.codes.view(rows, -1)
        yield name.removesuffix("weight") + "scale", held.scales.float().view(rows, -1)
