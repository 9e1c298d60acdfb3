"""Labels: the strings whose tokens a compact head scores."""

import string
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from vllm_ext_ascend.corpora.records import read_list
from vllm_ext_ascend.errors import InputError

# Capitals come first because small models follow them best.
OPTION_LABELS = (
    *string.ascii_uppercase,
    *string.ascii_lowercase,
    *string.digits,
    *"αβγδεζηθικλμνξοπρστυφχψω",
)
DEFAULT_LABELS = (*OPTION_LABELS, "yes", "no")
# How the prompt ends. On its own, SentencePiece would give a label a space in front.
_CONTEXT = "is ("


def composed(text: str) -> str:
    """Spell a letter and its accent as one character, as keyboards and tokenizers do."""
    return unicodedata.normalize("NFC", text)


def folded(label: str) -> str:
    """Return what labels share if they differ only in case, spacing or the coding of accents."""
    return composed(" ".join(composed(label).casefold().split()))


def tokens_after(tokenizer: Any, context: str, text: str) -> list[int]:
    """Return the tokens that `text` has when it follows those of `context`."""
    before = tokenizer.encode(context, add_special_tokens=False)
    both = tokenizer.encode(context + text, add_special_tokens=False)
    if both[: len(before)] == before:
        return both[len(before) :]
    return tokenizer.encode(text, add_special_tokens=False)


def starts_a_word(tokenizer: Any, token: int) -> bool:
    """Whether the token has a space in front, which decoding it alone may hide."""
    before = tokenizer.encode(_CONTEXT, add_special_tokens=False)
    return tokenizer.decode([*before, token]).startswith(f"{tokenizer.decode(before)} ")


def single_tokens(tokenizer: Any, labels: Sequence[str], context: str = _CONTEXT) -> dict[str, int]:
    """Return the token of each label that is exactly one, and drop the others."""
    found: dict[str, int] = {}
    for label in labels:
        ids = tokens_after(tokenizer, context, label)
        # Decoding shows an unknown token, and a tokenizer that folds case.
        if len(ids) == 1 and tokenizer.decode(ids).strip() == label.strip():
            found[label] = ids[0]
    return found


def label_tokens(tokenizer: Any, labels: Sequence[str] | None) -> dict[str, int]:
    """Return the token of every label, or of the default labels that are single tokens."""
    found = single_tokens(tokenizer, labels or DEFAULT_LABELS)
    if labels and not found.keys() >= set(labels):
        # SentencePiece holds many words only with a space in front; then all labels get one.
        found = single_tokens(tokenizer, labels, context="")
    owners: dict[int, str] = {}
    for label in labels or ():
        if label not in found:
            ids = tokenizer.encode(label, add_special_tokens=False)
            pieces = [tokenizer.decode([token]) for token in ids]
            raise InputError(
                f"label {label!r} must be one token, but is {len(ids)}: {pieces}; "
                "choose a shorter or more common label"
            )
        if found[label] in owners:
            raise InputError(
                f"label {label!r} is a duplicate of {owners[found[label]]!r}; drop one"
            )
        owners[found[label]] = label
    if not found:
        raise InputError("no default label is one token of this tokenizer; list your own labels")
    return found


def read_labels(path: Path, encoding: str | None = None) -> list[str]:
    if not (
        labels := read_list(path, ["label", "labels", "class", "classes", "category"], encoding)
    ):
        raise InputError(f"{path} holds no labels; write one on each line")
    return [composed(label) for label in labels]
