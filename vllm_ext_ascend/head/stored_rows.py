"""Read some rows of a checkpoint's output layer, and nothing else of it."""

import re
from collections.abc import Sequence

import torch

from vllm_ext_ascend.errors import InputError
from vllm_ext_ascend.files.shards import FLOATS, Checkpoint, Header
from vllm_ext_ascend.files.token_ids import check_token_ids
from vllm_ext_ascend.files.values import check_values
from vllm_ext_ascend.weights.scheme import FP8, INT8
from vllm_ext_ascend.weights.weight import QuantizedWeight

_HEAD = re.compile(r"((.*\.)?(lm_head|embed_out)|output|head)\.\w*weight(_packed)?")
_TABLE = re.compile(r"(.*\.)?(embed_tokens|wte|word_embeddings|tok_embeddings|embeddings?)\.weight")


def read_head_rows(checkpoint: Checkpoint, token_ids: Sequence[int]) -> tuple[torch.Tensor, int]:
    """Return the rows as they are stored (an 8-bit table's in float32), and the vocabulary size."""
    name = _find_head(checkpoint)
    header, scale_name = checkpoint.header(name), f"{name}_scale"
    by_row = (
        header.dtype in ("F8_E4M3", "I8")
        and scale_name in checkpoint.shard_of
        and f"{name}_zero_point" not in checkpoint.shard_of
        and checkpoint.header(scale_name) in (Header(f, (header.shape[0], 1)) for f in FLOATS)
    )
    if not by_row and header.dtype not in FLOATS:
        raise InputError(
            f"{name} is quantized ({header}); write the head file from the unquantized model"
        )
    vocab_size = header.shape[0]
    check_token_ids("the labels", token_ids, vocab_size, f"use the tokenizer that fits {name}")
    rows = checkpoint.read_rows(name, token_ids)
    check_values(name, rows)
    if by_row:
        scale = checkpoint.read_rows(scale_name, token_ids)
        check_values(scale_name, scale)
        scheme, codes = (INT8, rows) if header.dtype == "I8" else (FP8, rows.view(torch.uint8))
        rows = QuantizedWeight(scheme, codes, scale).dequantize()
    return rows, vocab_size


def _find_head(checkpoint: Checkpoint) -> str:
    config = {**(checkpoint.config.get("text_config") or {}), **checkpoint.config}
    # A config may be silent on tying; then a checkpoint without a head can only be tied.
    patterns = (_HEAD, _TABLE) if config.get("tie_word_embeddings", True) else (_HEAD,)
    for pattern in patterns:
        names = [name for name in checkpoint.shard_of if pattern.fullmatch(name)]
        names = [name for name in names if not re.search(r"mtp|layers\.\d", name)]
        if len(names) > 1:
            raise InputError(f"both {names[0]} and {names[1]} look like the output layer")
        if names:
            return names[0]
    raise InputError("lm_head.weight is missing, and no embedding is tied to it; use a whole model")
