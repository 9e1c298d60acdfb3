"""Put the cheaper head behind a drafter's logits processor, once its heads are shared."""

from typing import Any

import torch
from torch import nn
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

from vllm_ext_ascend.draft import spec
from vllm_ext_ascend.errors import InputError
from vllm_ext_ascend.logs import logger
from vllm_ext_ascend.settings import KEY


def after_loading(proposer: Any) -> None:
    target = proposer.speculative_config.target_model_config
    install(proposer.model, spec.resolved(target), target.dtype, proposer.device)


def install(
    drafter: nn.Module, asked: spec.DraftSpec | None, dtype: torch.dtype, device: torch.device
) -> None:
    name, layers = type(drafter).__name__, _output_layers(drafter)
    if asked is None:
        for layer in layers:
            rows = layer.org_vocab_size
            logger.info("Draft head of %s: all %d rows, %s", name, rows, _size(layer))
        return
    from vllm_ext_ascend.draft.head import CANDIDATES, DraftHead
    from vllm_ext_ascend.draft.rows import Share

    processors = [module for module in drafter.modules() if isinstance(module, LogitsProcessor)]
    if not (processors and layers):
        raise InputError(
            f"{name} does not score tokens with an output layer and a logits processor; "
            f"drop {KEY}.draft_head and {KEY}.draft_vocab"
        )
    token_ids, heads = asked["token_ids"], {}
    for layer in layers:
        head = heads[layer] = DraftHead(Share(layer, token_ids, dtype, device), asked["int4"])
        form = str(dtype).removeprefix("torch.")
        if head.int4:
            source = "the full head" if head.share.rows is None else "a copy of those rows"
            form = f"{head.int4.scheme}, the best {CANDIDATES} rescored with {source}"
        logger.info(
            "Draft head of %s: %d of %d rows in %s; %s, beside the full head's %s",
            *(name, len(token_ids or range(layer.org_vocab_size)), layer.org_vocab_size, form),
            *(_size(head), _size(layer)),
        )
    for processor in processors:
        _redirect(processor, heads)


def _redirect(processor: Any, heads: dict[Any, Any]) -> None:
    """Full logits, the local argmax and each of Ascend's ways to gather go through this method."""
    original = processor._apply_head

    def apply_head(
        lm_head: nn.Module, hidden_states: torch.Tensor, embedding_bias: torch.Tensor | None
    ) -> torch.Tensor:
        if lm_head not in heads:  # DSpark's small matrix for the token before.
            return original(lm_head, hidden_states, embedding_bias)
        logits = heads[lm_head](hidden_states, embedding_bias is not None)
        return logits.to(processor.head_dtype or logits.dtype)

    processor.draft_heads = nn.ModuleList(heads.values())  # So that sleep mode saves their buffers.
    processor._apply_head = apply_head


def _output_layers(drafter: nn.Module) -> list[Any]:
    """DeepSeek's kind has one for each MTP layer, and Cohere's and Gemma's use the embedding."""
    tables = [
        (name.rpartition(".")[2], module)
        for name, module in drafter.named_modules(remove_duplicate=False)
        if isinstance(module, VocabParallelEmbedding)
    ]
    heads = [module for name, module in tables if name.endswith("head")]
    if not heads:
        heads = [module for name, module in tables if name == "embed_tokens"]
    return list(dict.fromkeys(heads))


def _size(module: nn.Module) -> str:
    held = sum(tensor.nbytes for tensor in (*module.parameters(), *module.buffers()))
    return f"{held / 2**20:.1f} MiB a rank"
