"""A batch as the int8 operators take it: one row a decoded token, and prompts a few at a time."""

import itertools
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

# The most tokens of a request with its drafts. Decoding its cache costs about as many reads of it.
SHORT = 16
_PARAMETERS = ("actual_seq_lengths", "actual_seq_lengths_kv", "block_table")
# Each layer of a step asks for the same rows.
_last: list[Any] = [(), None]


class Rows(NamedTuple):
    """The fields of vllm-ascend's metadata that say where each request's tokens are."""

    actual_seq_lengths_q: list[int]
    seq_lens_list: list[int]
    block_tables: torch.Tensor

    @property
    def sizes(self) -> list[int]:
        return [end - start for start, end in itertools.pairwise([0, *self.actual_seq_lengths_q])]


def by_token(batch: Rows, longest: int) -> tuple[int, Rows]:
    """Make a request of each token, since the operator on codes takes one query a row.

    It stops at the first request of over `longest` tokens, and also returns how many came before.
    """
    if len(_last[0]) and all(x is y for x, y in zip(_last[0], (*batch, longest), strict=True)):
        return _last[1]
    sizes = [*itertools.takewhile(lambda size: size <= longest, batch.sizes)]
    tokens = [(row, back) for row, size in enumerate(sizes) for back in reversed(range(size))]
    lengths = [max(batch.seq_lens_list[row] - back, 0) for row, back in tokens]
    owners, table = [row for row, _ in tokens], batch.block_tables
    if owners != list(range(len(owners))):
        index = torch.tensor(owners, device="cpu", pin_memory=not table.is_cpu)
        table = table.index_select(0, index.to(table.device, non_blocking=True))
    rows = Rows(list(range(1, len(owners) + 1)), lengths, table[: len(owners)])
    _last[:] = (*batch, longest), (len(sizes), rows)
    return _last[1]


def bind(original: Callable[..., Any], task: Any, params: dict[str, Any]) -> Any:
    """Give a graph's replay such rows."""
    paged = all(params.get(name) is not None for name in _PARAMETERS)
    if paged and task.kwargs.get("key_antiquant_scale") is not None:
        _, rows = by_token(Rows(*(params[name] for name in _PARAMETERS)), sys.maxsize)
        params = params | dict(zip(_PARAMETERS, rows, strict=True))
    return original(task, params)


def prompt_groups(lengths: list[int], first: int, most: int) -> Iterator[slice]:
    """Yield runs of the requests from `first` on, which together have at most `most` tokens."""
    total = 0
    for row in range(first, len(lengths)):
        if total and total + lengths[row] > most:
            yield slice(first, row)
            first, total = row, 0
        total += lengths[row]
    yield slice(first, len(lengths))
