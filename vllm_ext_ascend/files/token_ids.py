"""Safetensors files that list tokens: head files and draft vocabularies."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from vllm_ext_ascend.errors import InputError
from vllm_ext_ascend.files.shards import open_file, read_headers

# What a file that records no version has.
FORMAT_VERSION = "1"


def read_token_ids(
    path: Path, vocab_size: int, fix: str, versions: Sequence[str] = (FORMAT_VERSION,)
) -> tuple[list[int], dict[str, str]]:
    """Return a file's `token_ids`, checked against the vocabulary, and its metadata."""
    header = read_headers(path).get("token_ids")
    if header is None or header.dtype[0] not in "IU" or len(header.shape) != 1:
        raise InputError(
            f"{path}: token_ids is {header or 'missing'}, not a list of integers; {fix}"
        )
    with open_file(path) as file:
        token_ids, metadata = file.get_tensor("token_ids").tolist(), file.metadata() or {}
    if (version := metadata.get("format_version", FORMAT_VERSION)) not in versions:
        raise InputError(
            f"{path} has format_version {version}, but this release reads "
            f"{', '.join(versions)}; upgrade vllm-ext-ascend"
        )
    if (recorded := metadata.get("vocab_size", str(vocab_size))) != str(vocab_size):
        raise InputError(
            f"{path} was made for a vocabulary of {recorded} tokens, not {vocab_size}; {fix}"
        )
    check_token_ids(f"{path}: token_ids", token_ids, vocab_size, fix)
    return token_ids, metadata


def check_token_ids(name: str, token_ids: Sequence[int], vocab_size: int, fix: str) -> None:
    if not token_ids:
        raise InputError(f"{name} is empty; {fix}")
    for token, count in Counter(token_ids).items():
        if count > 1:
            raise InputError(f"{name} holds the duplicate id {token}; {fix}")
        if not 0 <= token < vocab_size:
            raise InputError(
                f"{name} holds {token}, out of range for a vocabulary of {vocab_size}; {fix}"
            )
