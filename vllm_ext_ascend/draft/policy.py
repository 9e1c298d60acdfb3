"""Choose each step's number of drafts by measured tokens a second. It reads no clock itself.

The length in use is the one with the most expected tokens for its cost. Another gets a trial of a
few steps when its turn has come, and waits twice as long after each trial that it loses. Trials are
paid from a small share of the running time, so they cannot cost much more than that share.
"""

import math
from collections import defaultdict, deque
from collections.abc import Iterable
from dataclasses import dataclass

from vllm_ext_ascend.draft.estimates import Acceptance, Costs

TRIAL_SHARE = 0.01
# What a length must gain to replace the one in use. To start drafting takes a catch-up.
_MARGIN, _MARGIN_TO_START = 1.01, 1.03
_TIMINGS = 2  # The faster one counts: a length's first step may compile a kernel.
_USUAL_TRIAL, _LONGEST_TRIAL, _FIRST_WAIT, _LONGEST_WAIT = 4, 12, 32, 1024  # In steps.


@dataclass(frozen=True)
class Step:
    requests: int
    length: int  # Of the drafts that it makes for the next step.
    uniform: bool  # Whether each request verifies that many too.
    prefill: bool = False
    caught_up: int = 0  # Tokens that the drafter had skipped, and reads now.


@dataclass(frozen=True)
class _Timing:
    requests: int
    length: int
    seconds: float
    step: int

    def compares_with(self, requests: int, step: int) -> bool:
        return abs(math.log(requests / self.requests)) < 0.15 and step - self.step < _FIRST_WAIT

    def seconds_for(self, requests: int) -> float:
        """Halfway between a step whose time is fixed and one whose time is all in its tokens."""
        return self.seconds * math.sqrt(requests / self.requests)


@dataclass
class _Turn:
    step: int = 0
    wait: int = 0


@dataclass
class _Trial:
    length: int
    batch: int
    start: int
    gain_before: float
    base_seconds: float  # Of a step with no drafts.
    caught_up: int = 0
    excess_seconds: float = 0.0  # What its first steps took beyond the usual.


class Policy:
    """For each step call `choose`, then `begin`, and `finish` once its tokens have arrived.

    The next step may begin before this one finishes.
    """

    def __init__(self, longest: int) -> None:
        self.acceptance, self.costs = Acceptance(longest), Costs(longest)
        self.length = 0  # The one in use, which a trial interrupts.
        self._batch = 1
        self._steps, self._clock = 0, 0.0
        self._running: deque[Step] = deque()
        self._finished: Step | None = None
        self._timings: list[_Timing] = []  # The latest, all of one length.
        self._reference: _Timing | None = None  # Of the last length that had enough.
        self._turns: defaultdict[tuple[int, int], _Turn] = defaultdict(_Turn)
        self._trial: _Trial | None = None
        self._credit = 0.0  # Seconds that trials may still lose.
        self._catch_up_seconds, self._catch_up_tokens = 0.0, 1.0

    @property
    def gain(self) -> float:
        """Estimated tokens a second of the length in use, over those with no drafts."""
        return self._gains(self.costs.expected(self._batch))[self.length]

    def choose(self, requests: int, behind: int = 0) -> int:
        """`behind` is how many tokens the drafter would have to catch up on."""
        self._batch = _size_class(requests, self._batch)
        gains = self._gains(self.costs.expected(self._batch))
        if self._trial and not self._is_over(self._trial):
            return self._trial.length
        if self._trial:
            self._end(self._trial, gains)
        best = gains.index(max(gains))
        margin = _MARGIN if self.length else _MARGIN_TO_START
        if gains[best] > margin * gains[self.length] or not best:
            self.length = best
        self._trial = self._next_trial(requests, behind, gains)
        return self._trial.length if self._trial else self.length

    def begin(self, step: Step) -> None:
        self._running.append(step)

    def finish(self, now: float, verdicts: Iterable[tuple[int, int]]) -> None:
        """`verdicts` has each request's numbers of verified and of accepted drafts."""
        step, previous, seconds = self._running.popleft(), self._finished, now - self._clock
        self._finished, self._clock = step, now
        self._steps += 1
        self.acceptance.learn(verdicts)
        # The time between two outputs can hold the drafting of the earlier step, and the host's
        # work for the later ones.
        around = [previous or step, step, *self._running]
        if previous is None or seconds <= 0 or any(each.prefill for each in around):
            return
        alike = all(each.length == step.length and not each.caught_up for each in around)
        if alike and step.uniform:
            self._time(_Timing(step.requests, step.length, seconds, self._steps))
        elif (trial := self._trial) and any(each.caught_up for each in around):
            costs = self.costs.expected(trial.batch)
            usual = costs[step.length] if step.uniform else math.sqrt(costs[step.length])
            trial.excess_seconds += seconds - usual * trial.base_seconds
            trial.caught_up += step.caught_up

    def _gains(self, costs: list[float]) -> list[float]:
        return [tokens / cost for tokens, cost in zip(self.acceptance.tokens(), costs, strict=True)]

    def _time(self, timing: _Timing) -> None:
        self._timings = [
            *(
                earlier
                for earlier in self._timings[1 - _TIMINGS :]
                if earlier.length == timing.length
                and earlier.compares_with(timing.requests, timing.step)
            ),
            timing,
        ]
        if len(self._timings) < _TIMINGS:
            return
        requests, before = timing.requests, self._reference
        seconds = min(each.seconds_for(requests) for each in self._timings)
        self._reference = _Timing(requests, timing.length, seconds, timing.step)
        self._credit += TRIAL_SHARE * seconds
        if (
            before
            and before.length != timing.length
            and before.compares_with(requests, timing.step)
        ):
            batch, ratio = (
                _size_class(requests, self._batch),
                seconds / before.seconds_for(requests),
            )
            self.costs.compare(batch, before.length, timing.length, ratio, timing.step)
            for length in (before.length, timing.length):
                turn = self._turns[batch, length]
                turn.step, turn.wait = timing.step, turn.wait or _FIRST_WAIT

    def _next_trial(self, requests: int, behind: int, gains: list[float]) -> _Trial | None:
        timing, batch, now = self._reference, self._batch, self._steps
        if not (timing and timing.length == self.length and timing.compares_with(requests, now)):
            return None
        hoped = self._gains(self.costs.hoped(batch))
        turns = {n: self._turns[batch, n] for n in range(len(gains)) if n != self.length}
        due = [length for length, turn in turns.items() if now >= turn.step + turn.wait]
        if not due:
            return None
        length, costs = max(due, key=hoped.__getitem__), self.costs.expected(batch)
        trial = _Trial(length, batch, now, gains[length], timing.seconds / costs[self.length])
        catch_up = behind * self._catch_up_seconds / self._catch_up_tokens
        promising = hoped[length] > _MARGIN_TO_START * gains[self.length]
        new_and_promising = promising and not turns[length].wait
        if new_and_promising or self._credit >= self._loss(trial, _USUAL_TRIAL, gains) + catch_up:
            return trial
        return None

    def _loss(self, trial: _Trial, steps: int, gains: list[float]) -> float:
        seconds = steps * trial.base_seconds * self.costs.expected(trial.batch)[trial.length]
        return seconds * max(0.0, 1 - gains[trial.length] / gains[self.length])

    def _is_over(self, trial: _Trial) -> bool:
        timed = self._reference is not None and self._reference.length == trial.length
        return timed or trial.batch != self._batch or self._steps - trial.start >= _LONGEST_TRIAL

    def _end(self, trial: _Trial, gains: list[float]) -> None:
        steps = self._steps - trial.start + len(self._running)
        self._credit -= self._loss(trial, steps, gains)
        if trial.caught_up:
            excess = max(0.0, trial.excess_seconds)
            self._credit -= excess
            self._catch_up_seconds = self._catch_up_seconds / 2 + excess
            self._catch_up_tokens = self._catch_up_tokens / 2 + trial.caught_up
        turn = self._turns[trial.batch, trial.length]
        improved = gains[trial.length] > min(1.1 * trial.gain_before, gains[self.length])
        turn.wait = _FIRST_WAIT if improved else min(max(2 * turn.wait, _FIRST_WAIT), _LONGEST_WAIT)
        turn.step = self._steps


def _size_class(requests: int, current: int) -> int:
    """Batch sizes share their costs in classes, two to a doubling. A border is crossed late."""
    if abs(math.log2(requests / current)) < 0.35:
        return current
    return round(2 ** (round(2 * math.log2(requests)) / 2))
