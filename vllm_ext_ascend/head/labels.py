"""Labels: the strings whose tokens a compact head scores."""

import codecs
import string
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from vllm_ext_ascend.errors import InputError

# Capitals come first because small models follow them best.
OPTION_LABELS = (
    *string.ascii_uppercase,
    *string.ascii_lowercase,
    *string.digits,
    *"αβγδεζηθικλμνξοπρστυφχψω",
)
DEFAULT_LABELS = (*OPTION_LABELS, "yes", "no")


def single_tokens(tokenizer: Any, labels: Sequence[str]) -> dict[str, int]:
    """Return the token of each label that is exactly one, and drop the others."""
    found: dict[str, int] = {}
    for label in labels:
        ids = tokenizer.encode(label, add_special_tokens=False)
        # Decoding shows an unknown token, and a tokenizer that folds case.
        if len(ids) == 1 and tokenizer.decode(ids).strip() == label.strip():
            found[label] = ids[0]
    return found


def label_tokens(tokenizer: Any, labels: Sequence[str] | None) -> dict[str, int]:
    """Return the token of every label, or of the default labels that are single tokens."""
    found = single_tokens(tokenizer, labels or DEFAULT_LABELS)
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


def read_labels(path: Path) -> list[str]:
    """Read one label a line, from UTF-8 or from UTF-16 with a byte order mark."""
    data = path.read_bytes()
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(
            f"{path} is not UTF-8 text (byte {error.start}); save it as UTF-8"
        ) from error
    if not (labels := [line.strip() for line in text.splitlines() if line.strip()]):
        raise InputError(f"{path} holds no labels; write one on each line")
    return labels
