"""Head files: some rows of an output layer, and the token that each row scores."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import save_file

from vllm_ext_ascend.errors import InputError
from vllm_ext_ascend.files.disk import staged
from vllm_ext_ascend.files.shards import FLOATS, open_file, read_headers
from vllm_ext_ascend.files.token_ids import FORMAT_VERSION, read_token_ids
from vllm_ext_ascend.files.values import check_values

_REDO = "write it for this model with `vllm-ext-ascend head`"


@dataclass(frozen=True)
class HeadFile:
    weight: torch.Tensor
    token_ids: list[int]
    labels: list[str] | None


def write_head(path: Path, rows: torch.Tensor, tokens: Mapping[str, int], vocab_size: int) -> None:
    metadata = {
        "format_version": FORMAT_VERSION,
        "labels": json.dumps(list(tokens)),
        "vocab_size": str(vocab_size),
        "hidden_size": str(rows.shape[1]),
    }
    tensors = {"weight": rows.contiguous(), "token_ids": torch.tensor(list(tokens.values()))}
    with staged(path) as stage:
        save_file(tensors, stage, metadata)


def read_head(path: Path, vocab_size: int, width: int) -> HeadFile:
    """Read a head file, with or without metadata, for a model of this shape."""
    token_ids, metadata = read_token_ids(path, vocab_size, _REDO)
    header = read_headers(path).get("weight")
    shape = (len(token_ids), width)
    if header is None or header.dtype not in FLOATS or header.shape != shape:
        raise InputError(
            f"{path}: weight is {header or 'missing'}, but {shape[0]} token_ids and a model of "
            f"width {width} need floats of shape {shape}; {_REDO}"
        )
    with open_file(path) as file:
        weight = file.get_tensor("weight").clone()
    check_values(f"{path}: weight", weight)
    return HeadFile(weight, token_ids, _read_labels(path, metadata, len(token_ids)))


def _read_labels(path: Path, metadata: Mapping[str, str], count: int) -> list[str] | None:
    if "labels" not in metadata:
        return None
    try:
        labels = json.loads(metadata["labels"])
    except ValueError:
        labels = None
    if not isinstance(labels, list) or [type(label) for label in labels] != [str] * count:
        raise InputError(f"{path}: its labels are not a JSON list of {count} strings; {_REDO}")
    return labels
