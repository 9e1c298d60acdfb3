"""Draft vocabularies: the tokens that a drafter may propose."""

import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from vllm_ext_ascend.errors import InputError
from vllm_ext_ascend.files.disk import staged
from vllm_ext_ascend.files.token_ids import FORMAT_VERSION, read_token_ids

_REDO = "write it for this model with `vllm-ext-ascend draft-vocab`"


def write_draft_vocab(
    path: Path, token_ids: Sequence[int], vocab_size: int, tokenizer: Any
) -> None:
    metadata = {
        "format_version": FORMAT_VERSION,
        "vocab_size": str(vocab_size),
        "tokens_sha256": _digest(token_ids, tokenizer),
    }
    with staged(path) as stage:
        save_file({"token_ids": torch.tensor(token_ids)}, stage, metadata)


def read_draft_vocab(path: Path, vocab_size: int, tokenizer: Any) -> list[int]:
    """Return the ids in ascending order. Without a tokenizer, only their range is checked."""
    token_ids, metadata = read_token_ids(path, vocab_size, _REDO)
    recorded = metadata.get("tokens_sha256")
    if recorded and tokenizer is not None and recorded != _digest(token_ids, tokenizer):
        raise InputError(f"{path} belongs to another tokenizer; {_REDO}")
    return sorted(token_ids)


def _digest(token_ids: Sequence[int], tokenizer: Any) -> str:
    tokens = tokenizer.convert_ids_to_tokens(sorted(token_ids))
    return hashlib.sha256(json.dumps(tokens).encode()).hexdigest()
