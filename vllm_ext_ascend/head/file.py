"""Head files: some rows of an output layer, and the token or the class that each row scores."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import save_file

from vllm_ext_ascend.errors import InputError
from vllm_ext_ascend.files.disk import staged
from vllm_ext_ascend.files.shards import FLOATS, open_file, read_headers
from vllm_ext_ascend.files.token_ids import FORMAT_VERSION, read_token_ids
from vllm_ext_ascend.files.values import check_values
from vllm_ext_ascend.head.frame import SLOT

FITTED_VERSION = "2"
MAX_CLASSES = 4096
_REDO = "write it for this model with `vllm-ext-ascend head`"


@dataclass(frozen=True)
class HeadFile:
    weight: torch.Tensor
    token_ids: list[int]
    labels: list[str] | None = None
    # Only a fitted head has these.
    bias: torch.Tensor | None = None
    classes: list[str] | None = None
    prompt: str | None = None


def write_head(path: Path, rows: torch.Tensor, tokens: Mapping[str, int], vocab_size: int) -> None:
    tensors = {"weight": rows, "token_ids": torch.tensor(list(tokens.values()))}
    labels = json.dumps(list(tokens))
    _write(path, tensors, vocab_size, format_version=FORMAT_VERSION, labels=labels)


def write_fitted_head(
    path: Path,
    weight: torch.Tensor,
    bias: torch.Tensor,
    classes: Sequence[str],
    prompt: str,
    vocab_size: int,
) -> None:
    # The ids only carry the classes' scores through vLLM's sampler, so any will do.
    tensors = {"weight": weight, "bias": bias, "token_ids": torch.arange(len(classes))}
    names = json.dumps(list(classes))
    _write(path, tensors, vocab_size, format_version=FITTED_VERSION, classes=names, prompt=prompt)


def _write(path: Path, tensors: dict[str, torch.Tensor], vocab_size: int, **metadata: str) -> None:
    metadata |= {"vocab_size": str(vocab_size), "hidden_size": str(tensors["weight"].shape[1])}
    with staged(path) as stage:
        save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, stage, metadata)


def read_head(path: Path, vocab_size: int, width: int) -> HeadFile:
    """Read a head file, with or without metadata, for a model of this shape."""
    token_ids, metadata = read_token_ids(path, vocab_size, _REDO, (FORMAT_VERSION, FITTED_VERSION))
    count = len(token_ids)
    weight = _read_floats(path, "weight", (count, width), width)
    if metadata.get("format_version") != FITTED_VERSION:
        labels = _read_names(path, metadata, "labels", count) if "labels" in metadata else None
        return HeadFile(weight, token_ids, labels)
    bias = _read_floats(path, "bias", (count,), width)
    classes = _read_names(path, metadata, "classes", count)
    if len(set(classes)) < count:
        raise InputError(f"{path}: two of its classes have one name; {_REDO}")
    if metadata.get("prompt", "").count(SLOT) != 1:
        raise InputError(f"{path}: its prompt does not hold {SLOT} once; {_REDO}")
    return HeadFile(weight, token_ids, bias=bias, classes=classes, prompt=metadata["prompt"])


def _read_floats(path: Path, name: str, shape: tuple[int, ...], width: int) -> torch.Tensor:
    header = read_headers(path).get(name)
    if header is None or header.dtype not in FLOATS or header.shape != shape:
        raise InputError(
            f"{path}: {name} is {header or 'missing'}, but {shape[0]} token_ids and a model of "
            f"width {width} need floats of shape {shape}; {_REDO}"
        )
    with open_file(path) as file:
        tensor = file.get_tensor(name).clone()
    check_values(f"{path}: {name}", tensor)
    return tensor


def _read_names(path: Path, metadata: Mapping[str, str], key: str, count: int) -> list[str]:
    try:
        names = json.loads(metadata.get(key, ""))
    except (ValueError, RecursionError):
        names = None
    if not isinstance(names, list) or [type(name) for name in names] != [str] * count:
        raise InputError(f"{path}: its {key} are not a JSON list of {count} strings; {_REDO}")
    return names
