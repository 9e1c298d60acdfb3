"""Two costs that vLLM 0.30 has for each request, and so for each option of a decision."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch

from vllm_ext_ascend.decisions.tails import RESUME


def copy_blocks(
    original: Callable[..., None],
    kv_caches: Iterable[torch.Tensor],
    num_blocks: int,
    kv_cache_block_copies: Sequence[tuple[int, int]],
) -> None:
    """On a CPU, copy each block as one run of bytes. vLLM gathers and scatters single elements."""
    caches, copies = list(kv_caches), kv_cache_block_copies
    # vLLM reads every source before it writes.
    chained = {source for source, _ in copies} & {target for _, target in copies}
    if chained or not all(cache.is_cpu and cache.is_contiguous() for cache in caches):
        original(caches, num_blocks, copies)
        return
    for cache in caches:
        blocks = cache.view(num_blocks, -1).view(torch.uint8).numpy()
        for source, target in copies:
            blocks[target] = blocks[source]


def score_paths(
    original: Callable[..., Any],
    runner: Any,
    hidden_states: torch.Tensor,
    num_scheduled_tokens: dict[str, int],
) -> Any:
    """Read the output layer once for many options. The V1 runner reads it again for each."""
    paths = [hidden_states[rows] for rows in _paths(runner, num_scheduled_tokens)]
    if len(paths) < 2:
        return original(runner, hidden_states, num_scheduled_tokens)
    model = runner.get_model()
    compute = model.compute_logits
    model.compute_logits = Batcher(compute, paths, runner.max_num_reqs)
    try:
        return original(runner, hidden_states, num_scheduled_tokens)
    finally:
        model.compute_logits = compute


def _paths(runner: Any, scheduled: dict[str, int]) -> Iterator[slice]:
    """Yield the rows that score a decision's own prompt, in the order that vLLM asks for them."""
    for name in runner.num_prompt_logprobs:
        extra = runner.requests[name].sampling_params.extra_args or {}
        if RESUME in extra and (count := scheduled.get(name, 0) - 1) > 0:
            first = int(runner.query_start_loc.np[runner.input_batch.req_id_to_index[name]])
            yield slice(first, first + count)


class Batcher:
    """When one of `expected` is asked for, compute the next ones too, up to `most_rows` in all.

    Start-up has left memory for the logits of one row a request, and for no more.
    """

    def __init__(
        self,
        compute: Callable[[torch.Tensor], torch.Tensor],
        expected: Sequence[torch.Tensor],
        most_rows: int,
    ) -> None:
        self._compute, self._most_rows = compute, most_rows
        self._waiting = {_place(rows): rows for rows in expected}
        self._ready: dict[tuple[int, int], torch.Tensor] = {}

    def __call__(self, hidden: torch.Tensor) -> torch.Tensor:
        place = _place(hidden)
        if place in self._waiting:
            batch, room = {place: self._waiting.pop(place)}, self._most_rows - len(hidden)
            for other, rows in list(self._waiting.items()):
                if (room := room - len(rows)) < 0:
                    break
                batch[other] = self._waiting.pop(other)
            logits = self._compute(torch.cat([*batch.values()]))
            self._ready = dict(zip(batch, logits.split([*map(len, batch.values())]), strict=True))
        return self._ready.pop(place) if place in self._ready else self._compute(hidden)


def _place(rows: torch.Tensor) -> tuple[int, int]:
    return rows.data_ptr(), len(rows)
