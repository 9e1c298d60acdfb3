"""Head files: some rows of an output layer, and the token or the class that each row scores."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import torch
from pydantic import Field, TypeAdapter, ValidationError
from safetensors.torch import save_file

from vllm_ext_ascend.errors import InputError
from vllm_ext_ascend.files.disk import staged
from vllm_ext_ascend.files.shards import FLOATS, open_file, read_headers
from vllm_ext_ascend.files.token_ids import FORMAT_VERSION, read_token_ids
from vllm_ext_ascend.files.values import check_values
from vllm_ext_ascend.head.fingerprint import Fingerprint
from vllm_ext_ascend.head.wording import Wording

_FITTED_VERSION = "3"
_VERSIONS = (FORMAT_VERSION, "2", _FITTED_VERSION)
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
    wording: Wording | None = None
    fingerprint: Fingerprint | None = None  # From version 3.


def write_head(path: Path, rows: torch.Tensor, tokens: Mapping[str, int], vocab_size: int) -> None:
    tensors = {"weight": rows, "token_ids": torch.tensor(list(tokens.values()))}
    labels = json.dumps(list(tokens))
    _write(path, tensors, vocab_size, format_version=FORMAT_VERSION, labels=labels)


def write_fitted_head(
    path: Path,
    weight: torch.Tensor,
    bias: torch.Tensor,
    classes: Sequence[str],
    wording: Wording,
    fingerprint: Fingerprint | None,
    vocab_size: int,
) -> None:
    # The ids only carry the classes' scores through vLLM's sampler, so any will do.
    tensors = {"weight": weight, "bias": bias, "token_ids": torch.arange(len(classes))}
    metadata = {"classes": json.dumps(list(classes)), "prompt": wording.prompt}
    if wording.question is not None:
        metadata["question"] = wording.question
    if wording.chat is not None:
        metadata["chat"] = json.dumps(wording.chat)
    if fingerprint is not None:
        tensors["probe_states"] = fingerprint.states
        metadata["probes"] = json.dumps(fingerprint.probes)
        metadata["quantized"] = json.dumps(fingerprint.quantized)
    _write(path, tensors, vocab_size, format_version=_FITTED_VERSION, **metadata)


def _write(path: Path, tensors: dict[str, torch.Tensor], vocab_size: int, **metadata: str) -> None:
    metadata |= {"vocab_size": str(vocab_size), "hidden_size": str(tensors["weight"].shape[1])}
    with staged(path) as stage:
        save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, stage, metadata)


def read_head(path: Path, vocab_size: int, width: int) -> HeadFile:
    """Read a head file, with or without metadata, for a model of this shape."""
    token_ids, metadata = read_token_ids(path, vocab_size, _REDO, _VERSIONS)
    count = len(token_ids)
    weight = _read_floats(path, "weight", (count, width), width)
    if metadata.get("format_version", FORMAT_VERSION) == FORMAT_VERSION:
        labels = _read_names(path, metadata, "labels", count) if "labels" in metadata else None
        return HeadFile(weight, token_ids, labels)
    bias = _read_floats(path, "bias", (count,), width)
    classes = _read_names(path, metadata, "classes", count)
    if len(set(classes)) < count:
        raise InputError(f"{path}: two of its classes have one name; {_REDO}")
    chat = _read_tokens(path, metadata, "chat", vocab_size)
    try:
        wording = Wording(metadata.get("prompt", ""), metadata.get("question"), chat)
    except InputError as error:
        raise InputError(f"{path}: {error}; {_REDO}") from None
    fingerprint = None
    if probes := _read_tokens(path, metadata, "probes", vocab_size):
        shape = (len(probes), min(width, Fingerprint.WIDTH))
        states = _read_floats(path, "probe_states", shape, width)
        fingerprint = Fingerprint(probes, states, metadata.get("quantized") == "true")
    return HeadFile(weight, token_ids, None, bias, classes, wording, fingerprint)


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


def _read_tokens(
    path: Path, metadata: Mapping[str, str], key: str, vocab_size: int
) -> list[list[int]] | None:
    if key not in metadata:
        return None
    token = Annotated[int, Field(ge=0, lt=vocab_size)]
    try:
        return TypeAdapter(list[list[token]]).validate_json(metadata[key], strict=True)
    except ValidationError:
        raise InputError(f"{path}: its {key} is not JSON lists of token ids; {_REDO}") from None
