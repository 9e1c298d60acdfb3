"""Head files: some rows of an output layer, and the token or the class that each row scores."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, ClassVar

import torch
from pydantic import Field, TypeAdapter, ValidationError
from safetensors.torch import save_file

from vllm_ext_ascend.errors import InputError
from vllm_ext_ascend.files.disk import staged
from vllm_ext_ascend.files.shards import FLOATS, open_file, read_headers
from vllm_ext_ascend.files.token_ids import FORMAT_VERSION, read_token_ids
from vllm_ext_ascend.files.values import check_values

_FITTED_VERSION = "3"
_VERSIONS = (FORMAT_VERSION, "2", _FITTED_VERSION)
MAX_CLASSES = 4096
TEXT, QUESTION = "{text}", "{question}"
_THRESHOLD: TypeAdapter[float | None] = TypeAdapter(Annotated[float, Field(ge=0, le=1)] | None)
_REDO = "write it for this model with `vllm-ext-ascend head`"


@dataclass(frozen=True)
class Wording:
    """What a fitted head's model reads around each text."""

    prompt: str
    question: str | None = None
    # The tokens before and after a user's message, if the prompt is one.
    chat: Sequence[list[int]] | None = None

    def __post_init__(self) -> None:
        if self.prompt.count(TEXT) != 1:
            raise InputError(f"the prompt {self.prompt!r} must hold {TEXT} once, for the text")
        if self.chat is not None and len(self.chat) != 2:
            raise InputError("the chat must be two lists of tokens")

    def __str__(self) -> str:
        return f"{self.prompt!r}{', in the chat template' if self.chat else ''}"


@dataclass(frozen=True)
class Fingerprint:
    """What tells the model that a head was fitted on from another of its shape."""

    WIDTH: ClassVar[int] = 127  # As many values as one engine request can name.

    probes: list[list[int]]
    states: torch.Tensor  # The start of the last hidden state of each probe.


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
    threshold: float | None = None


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
    threshold: float | None = None,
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
    if threshold is not None:
        metadata["threshold"] = json.dumps(threshold)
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
        if not all(probes):
            raise InputError(f"{path}: one of its probes is empty; {_REDO}")
        shape = (len(probes), min(width, Fingerprint.WIDTH))
        states = _read_floats(path, "probe_states", shape, width)
        fingerprint = Fingerprint(probes, states)
    try:
        threshold = _THRESHOLD.validate_json(metadata.get("threshold", "null"), strict=True)
    except ValidationError:
        raise InputError(f"{path}: its threshold is not a number from 0 to 1; {_REDO}") from None
    return HeadFile(weight, token_ids, None, bias, classes, wording, fingerprint, threshold)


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
