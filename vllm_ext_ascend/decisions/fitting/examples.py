"""Read labelled texts to fit a head on."""

import random
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from vllm_ext_ascend.corpora.records import File, Record
from vllm_ext_ascend.decisions.labels import composed, folded
from vllm_ext_ascend.decisions.template import as_text
from vllm_ext_ascend.errors import InputError
from vllm_ext_ascend.head.file import MAX_CLASSES
from vllm_ext_ascend.logs import logger

_TEXTS = ("text", "state", "message", "sentence", "utterance", "review", "query", "input")
_LABELS = ("label_text", "label", "category", "class", "intent", "target", "labels")


@dataclass(frozen=True)
class Example:
    text: str
    label: str
    place: str


def read_examples(
    path: Path,
    text_column: str | None = None,
    label_column: str | None = None,
    encoding: str | None = None,
) -> list[Example]:
    """Return each distinct example once, in an order that does not depend on the file's."""
    texts = [text_column] if text_column else _TEXTS
    labels = [label_column] if label_column else _LABELS
    examples = []
    for record in File(path, encoding).records([*texts, *labels]):
        text = _cell(record, record.column(texts, "name the texts' column with --text-column"))
        name = record.column(labels, "name the labels' column with --label-column")
        if isinstance(record.fields[name], list | dict):
            raise InputError(f"{record.place}, has several values under {name}; give one label")
        label = _cell(record, name)
        if bool(text) != bool(label):
            missing = "label" if text else "text"
            raise InputError(f"{record.place}, has no {missing}; fill it in or remove the row")
        if text:
            examples.append(Example(text, composed(label), record.place))
    # A repeat would be tested on itself in cross-validation.
    distinct = {(e.label, composed(e.text)): e for e in _one_spelling(examples)}
    if repeats := len(examples) - len(distinct):
        logger.warning(f"{path} repeats {repeats} of its examples; each counts once")
    examples = [distinct[key] for key in sorted(distinct)]
    _check_classes(path, examples)
    return examples


def sample(examples: Sequence[Example], count: int, least: int) -> list[int]:
    """Return the places of about `count` examples in the classes' shares, `least` of each."""
    places, draw = defaultdict(list), random.Random(0)
    for place, example in enumerate(examples):
        places[example.label].append(place)
    sizes = (max(least, round(count * len(some) / len(examples))) for some in places.values())
    drawn = (draw.sample(s, min(n, len(s))) for s, n in zip(places.values(), sizes, strict=True))
    return sorted(place for some in drawn for place in some)


def _cell(record: Record, name: str) -> str:
    value: Any = record.fields[name]
    if isinstance(value, float) and value.is_integer():  # As pandas saves whole numbers.
        value = int(value)
    try:
        return "" if value is None else as_text(value).encode().decode().strip()
    except (TypeError, ValueError) as error:
        raise InputError(f"{record.place}, has no valid text under {name}; correct it") from error


def _one_spelling(examples: list[Example]) -> list[Example]:
    """Labels that differ only in case or spacing are one class, under their commonest spelling."""
    spellings = defaultdict(list)
    for label, _ in Counter(example.label for example in examples).most_common():
        spellings[folded(label)].append(label)
    for first, *others in spellings.values():
        if others:
            logger.warning(f"{', '.join(map(repr, others))} is read as the label {first!r}")
    return [replace(e, label=spellings[folded(e.label)][0]) for e in examples]


def _check_classes(path: Path, examples: list[Example]) -> None:
    counts = Counter(example.label for example in examples)
    if not 2 <= len(counts) <= MAX_CLASSES:
        raise InputError(
            f"{path} has {len(counts)} distinct labels; give examples of 2 to {MAX_CLASSES}"
        )
    for example in examples:
        if counts[example.label] == 1:
            raise InputError(
                f"{example.place}, is the only example of {example.label[:80]!r}; "
                "give at least 2 of each label, and 10 if you can"
            )
