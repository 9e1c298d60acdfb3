"""Put a compact head into any model that vLLM has just built."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
from torch import nn
from vllm.config import ModelConfig
from vllm.distributed import get_pp_group
from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    UnquantizedEmbeddingMethod,
    VocabParallelEmbedding,
)

from vllm_ext_ascend.errors import InputError
from vllm_ext_ascend.head.file import read_head
from vllm_ext_ascend.head.rows import CompactHead
from vllm_ext_ascend.head.spec import HeadSpec
from vllm_ext_ascend.layers.embedding import QuantizedEmbeddingMethod
from vllm_ext_ascend.logs import logger
from vllm_ext_ascend.patching import wrap

_READABLE = (UnquantizedEmbeddingMethod, UnquantizedLinearMethod, QuantizedEmbeddingMethod)


class CompactLogitsProcessor(nn.Module):
    """Scores with the compact head, whichever layer the model passes in."""

    def __init__(self, stock: LogitsProcessor, head: CompactHead) -> None:
        super().__init__()
        self.stock = stock
        stock.logits_as_input = True
        self._score, self._scatter = head.forward, head.scatter

    def forward(self, _: nn.Module, hidden_states: torch.Tensor, *__: Any, **___: Any) -> Any:
        # Scale and soft cap come first: a soft cap would make minus infinity finite.
        return self._scatter(self.stock(None, self._score(hidden_states, self.stock.head_dtype)))


class FittedLogitsProcessor(CompactLogitsProcessor):
    """The model's scale and soft cap belong to its own rows, not to fitted ones."""

    def forward(self, _: nn.Module, hidden_states: torch.Tensor, *__: Any, **___: Any) -> Any:
        return self._scatter(self._score(hidden_states, torch.float32))


def install_compact_head(model: nn.Module, spec: HeadSpec, config: ModelConfig) -> None:
    owners = [m for m in model.modules() if _child(m, "logits_processor", LogitsProcessor)]
    if not get_pp_group().is_last_rank:
        # Some classes build a head on every pipeline stage; only the last one uses it.
        owners = [owner for owner in owners if _tables(owner, ParallelLMHead)]
        if not owners:
            return
    source = _find_source(model, owners)
    owner = owners[0]
    if not spec["file"] and not isinstance(source.quant_method, _READABLE):
        raise InputError(
            f"the head is quantized ({type(source.quant_method).__name__}), so labels cannot take "
            'its rows; run `vllm-ext-ascend head` on the original model and set "head"'
        )
    vocab_size, width = config.get_vocab_size(), source.embedding_dim
    file = read_head(Path(spec["file"]), vocab_size, width) if spec["file"] else None
    fitted = spec["classes"] is not None
    head = CompactHead(
        spec["token_ids"],
        vocab_size,
        width,
        # A fitted row's terms are large and cancel, which 16 bits cannot hold.
        torch.float32 if fitted else config.dtype,
        has_bias=fitted or getattr(source, "bias", None) is not None,
        fixed_rows=file.weight if file else None,
        fixed_bias=file.bias if file else None,
    )
    _replace_tables(model, owner, source, head)
    processor = FittedLogitsProcessor if fitted else CompactLogitsProcessor
    owner.logits_processor = processor(owner.logits_processor, head)
    _require_rows(model, head)
    logger.info("Compact head: %d of %d rows", len(spec["token_ids"]), vocab_size)


def _child(module: nn.Module, name: str, kind: type) -> bool:
    return isinstance(dict(module.named_children()).get(name), kind)


def _tables(module: nn.Module, kind: type = VocabParallelEmbedding) -> list[Any]:
    return [table for table in module.modules() if isinstance(table, kind)]


def _find_source(model: nn.Module, owners: list[nn.Module]) -> Any:
    """Return the layer that gives the logits: the head, or the embedding where there is none."""
    if len(owners) == 1:
        heads = _tables(owners[0], ParallelLMHead)
        if len(heads) == 1:
            return heads[0]
        if not heads and (tables := _tables(owners[0])):
            return tables[0]
    raise InputError(
        f"{type(model).__name__} has no single output layer to make compact; "
        "serve it with its whole output layer"
    )


def _replace_tables(model: nn.Module, owner: nn.Module, source: Any, head: CompactHead) -> None:
    """Drop every layer that holds the source's weight, but for an embedding still in use."""
    weight = next(source.parameters())
    layer: Any
    for name, layer in list(model.named_modules(remove_duplicate=False)):
        if not isinstance(layer, VocabParallelEmbedding) or next(layer.parameters()) is not weight:
            continue
        if isinstance(layer, ParallelLMHead) or not get_pp_group().is_first_rank:
            model.set_submodule(name, head)
        else:
            for part, parameter in layer.named_parameters():
                _share_loads(parameter, part, head)
    if head not in owner.modules():
        owner.compact_head = head


def _share_loads(parameter: nn.Parameter, name: str, head: CompactHead) -> None:
    def load(
        original: Callable[..., None], param: nn.Parameter, loaded_weight: torch.Tensor
    ) -> None:
        original(param, loaded_weight)
        if not param.is_meta:  # A reload first calls each loader on a meta tensor, to count.
            head.load_weights([(name, loaded_weight)])

    wrap(parameter, "weight_loader", load)


def _require_rows(model: nn.Module, head: CompactHead) -> None:
    """Load a head file's rows with every load, and stop if the first leaves the head empty."""
    prefix = next(name for name, module in model.named_modules() if module is head)
    needed = dict(head.named_parameters()).keys()

    def load(
        original: Callable[..., set[str] | None], weights: Iterable[tuple[str, torch.Tensor]]
    ) -> set[str] | None:
        loaded = original(weights)
        head.load_fixed_rows()
        if missing := needed - head.filled:
            raise InputError(
                f"{prefix}.{min(missing)} is missing, and no embedding is tied to it; "
                "restore the checkpoint"
            )
        return None if loaded is None else {*loaded, *(f"{prefix}.{name}" for name in needed)}

    wrap(model, "load_weights", load)
