"""The scheduler's account of the tokens that a paused drafter has not read.

While no drafts are asked for, the drafter does not run, so its KV cache falls behind. It catches up
before it next runs. What that takes depends on its inputs:

- A draft model reads only tokens, so it can catch up on anything at any time. It skips prompts
  too. Cached blocks that it has not filled are marked, and filled for whoever next uses them.
- MTP and EAGLE read the model's hidden states, which the worker has to keep meanwhile. They skip
  only decoding steps, and catch up when enough have gathered. Blocks that they never filled are
  dropped from the prefix cache.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

LONGEST_PAUSE = 32  # In steps, for a drafter that reads hidden states.


class Scheduled(NamedTuple):
    """One request's part in a step."""

    request: str
    computed: int  # Tokens before this step.
    new: int
    prefill: bool
    tokens: Sequence[int]


class Span(NamedTuple):
    """Positions to catch up on. For a draft model, `tokens` has theirs and the one after."""

    request: str
    start: int
    end: int
    tokens: Sequence[int] = ()


@dataclass
class Plan:
    """What every worker's drafter does in a step: nothing, or these spans and then its work."""

    pause: bool
    spans: list[Span] = field(default_factory=list)


@dataclass(frozen=True)
class Blocks:
    """The drafter's part of the prefix cache."""

    size: int
    of: Callable[[str], list[int]]
    evict: Callable[[set[int]], object]


class SkippedTokens:
    def __init__(self, reads_hidden_states: bool, capacity: int, blocks: Blocks | None) -> None:
        """A worker keeps at most `capacity` hidden states. `blocks` is for prefix caching."""
        self._reads_hidden_states, self._capacity = reads_hidden_states, capacity
        self._blocks = blocks
        # Counts, not positions: with steps in flight, a position assumes that all drafts pass.
        self._skipped: dict[str, int] = {}
        self._cached: dict[str, int] = {}  # Each request's hit, until its blocks are checked.
        self._unfilled: set[int] = set()

    @property
    def behind(self) -> int:
        return sum(self._skipped.values())

    def plan(self, batch: Sequence[Scheduled], drafts: bool) -> Plan:
        """`drafts` says whether the step makes or verifies any."""
        for each in batch:
            if each.request not in self._skipped:
                self._skipped[each.request] = 0
                if each.computed and self._blocks and not self._reads_hidden_states:
                    self._cached[each.request] = each.computed
        if drafts or not self._can_skip(batch):
            return Plan(False, list(filter(None, map(self._catch_up, batch))))
        for each in batch:
            self._skipped[each.request] += each.new
            if each.prefill:  # A neighbour may share these blocks at once.
                self._unfilled |= self._from(each.request, each.computed)
        return Plan(True)

    def release(self, request: str, computed: int) -> None:
        """Call it before a finished or preempted request's blocks are freed."""
        self._cached.pop(request, None)
        if (skipped := self._skipped.pop(request, 0)) and self._blocks:
            unfilled = self._from(request, computed - skipped)
            if self._reads_hidden_states:
                self._blocks.evict(unfilled)
            else:
                self._unfilled |= unfilled

    def _can_skip(self, batch: Sequence[Scheduled]) -> bool:
        return not self._reads_hidden_states or (
            self.behind + len(batch) <= self._capacity
            and all(not e.prefill and self._skipped[e.request] < LONGEST_PAUSE for e in batch)
        )

    def _catch_up(self, each: Scheduled) -> Span | None:
        request, end = each.request, each.computed
        start, self._skipped[request] = end - self._skipped[request], 0
        if (cached := self._cached.pop(request, 0)) and self._unfilled and self._blocks:
            starts = zip(
                range(0, cached, self._blocks.size), self._blocks.of(request), strict=False
            )
            start = next((first for first, block in starts if block in self._unfilled), start)
        if self._unfilled and (start < end or each.prefill):
            self._unfilled -= self._from(request, start)
        if start == end:
            return None
        if self._reads_hidden_states:
            return Span(request, start, end)
        # The token at `end` may still be on the device. The step itself writes that position again.
        return Span(request, start, end, [*each.tokens[start : end + 1], 0][: end + 1 - start])

    def _from(self, request: str, start: int) -> set[int]:
        """Return a request's blocks from the one that holds a position."""
        return (
            set(self._blocks.of(request)[start // self._blocks.size :]) if self._blocks else set()
        )
