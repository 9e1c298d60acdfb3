"""Count a corpus's tokens, and choose the draft vocabulary from the counts."""

import itertools
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Any

HELD_OUT = 10  # One passage in this many.
_BATCH = 256


@dataclass
class Counts:
    ranked: Counter[int] = field(default_factory=Counter)
    held_out: Counter[int] = field(default_factory=Counter)

    def coverage(self, token_ids: Iterable[int]) -> float:
        return sum(self.held_out[token] for token in token_ids) / self.held_out.total()


def count_tokens(passages: Iterable[str], tokenizer: Any) -> Counts:
    counts, passages = Counts(), iter(passages)
    turns = itertools.cycle([*[counts.ranked] * (HELD_OUT - 1), counts.held_out])
    while batch := list(itertools.islice(passages, _BATCH)):
        for ids in tokenizer(batch, add_special_tokens=False, verbose=False)["input_ids"]:
            next(turns).update(ids)
    return counts


def special_tokens(tokenizer: Any, config: dict[str, Any]) -> set[int]:
    """Added tokens count too: `<think>` and `<tool_call>` are seldom marked as special."""
    ends = config.get("eos_token_id")
    ends = [ends] if isinstance(ends, int) else ends or []
    return {*tokenizer.all_special_ids, *tokenizer.added_tokens_decoder, *ends}


def choose_tokens(
    counts: Counter[int], special: Collection[int], size: int, vocab_size: int
) -> list[int]:
    """Ties go to the lower id, which a BPE tokenizer gives to the commoner token."""
    order = sorted(range(vocab_size), key=lambda token: (token not in special, -counts[token]))
    return sorted(order[:size])
