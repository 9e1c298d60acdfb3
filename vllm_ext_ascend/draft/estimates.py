"""What drafts yield and what they cost, as learned from the steps that ran."""

import itertools
import math
import operator
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np


class Acceptance:
    """For each position, the chance that its draft is accepted once the earlier ones were.

    Old evidence fades. A position with little evidence is taken to be like the one before it.
    """

    _FADING, _MOST_WEIGHT, _GUESS, _GUESS_WEIGHT = 0.98, 256, 0.7, 3

    def __init__(self, positions: int) -> None:
        self._means, self._weights = [self._GUESS] * positions, [0.0] * positions

    def learn(self, verdicts: Iterable[tuple[int, int]]) -> None:
        """Take one step's numbers of verified and of accepted drafts, a pair for each request."""
        means = self._means
        weights = [min(weight * self._FADING, self._MOST_WEIGHT) for weight in self._weights]
        weights[0] = max(weights[0], self._GUESS_WEIGHT)
        for verified, accepted in verdicts:
            for position in range(min(verified, accepted + 1)):
                weights[position] += 1
                means[position] += ((position < accepted) - means[position]) / weights[position]
        self._weights = weights

    def chances(self) -> list[float]:
        chances = self._means[:1]
        for mean, weight in zip(self._means[1:], self._weights[1:], strict=True):
            share = weight / (weight + self._GUESS_WEIGHT)
            chances.append(share * mean + (1 - share) * chances[-1])
        return chances

    def tokens(self) -> list[float]:
        """Return the tokens that a request gets from a step, for each length from 0 up."""
        reached = itertools.accumulate(self.chances(), operator.mul, initial=1.0)
        return list(itertools.accumulate(reached))


@dataclass
class _Measured:
    log_cost: float
    variance: float  # In units of one comparison's.
    step: int


class Costs:
    """The time of a step at each length, over that of a step with no drafts, by batch size.

    Only ratios are kept, each from two lengths that ran one after the other. Seconds would go
    stale as contexts grow, while the length in use is the only one being timed.
    """

    _UNKNOWN, _LEAST_VARIANCE, _STEPS_TO_AGE = 30.0, 0.3, 400
    # What each draft may add to a step, before anything is measured.
    _HOPED, _FEARED = 0.3, 1.2

    def __init__(self, longest: int) -> None:
        self._lengths = np.arange(longest + 1)
        self._measured: dict[int, dict[int, _Measured]] = {}
        self._curves: dict[int, tuple[list[float], list[float]]] = {}

    def compare(self, batch: int, first: int, second: int, ratio: float, step: int) -> None:
        """Learn that the second length took `ratio` times as long. The less certain moves more."""
        expected = self.expected(batch)
        known = self._measured.setdefault(batch, {})
        error = math.log(ratio * expected[first] / expected[second])
        sides = [
            (known.setdefault(n, _Measured(math.log(expected[n]), self._UNKNOWN, step)), sign)
            for n, sign in ((first, -1), (second, 1))
            if n
        ]
        for side, _ in sides:
            side.variance += (step - side.step) / self._STEPS_TO_AGE
        total = 1 + sum(side.variance for side, _ in sides)
        for side, sign in sides:
            share = side.variance / total
            side.log_cost = max(0.0, side.log_cost + sign * share * error)
            side.variance, side.step = max(side.variance * (1 - share), self._LEAST_VARIANCE), step
        self._curves.clear()

    @property
    def measured(self) -> bool:
        return bool(self._measured)

    def expected(self, batch: int) -> list[float]:
        """For each length. Where it has to guess, it errs towards fewer drafts."""
        return self._curve(batch)[0]

    def hoped(self, batch: int) -> list[float]:
        """Like `expected`, but its guesses err towards more drafts."""
        return self._curve(batch)[1]

    def _curve(self, batch: int) -> tuple[list[float], list[float]]:
        if batch not in self._curves:
            expected, hoped = self._extra(batch)
            self._curves[batch] = (1 + expected).tolist(), (1 + hoped).tolist()
        return self._curves[batch]

    def _extra(self, batch: int) -> tuple[np.ndarray, np.ndarray]:
        """What drafts add to a step grows with the batch, but at most in proportion."""
        if batch in self._measured:
            extra = self._filled_in(batch)
            guessed = ~np.isin(self._lengths, list(self._measured[batch]))
            return extra, np.where(guessed, 0.8 * extra, extra)
        below = max((size for size in self._measured if size < batch), default=None)
        above = min((size for size in self._measured if size > batch), default=None)
        feared = self._FEARED * self._lengths
        if below is None:
            expected = feared if above is None else self._filled_in(above)
            return expected, np.minimum(expected, self._HOPED * self._lengths)
        less = self._filled_in(below)
        if above is None:
            return np.maximum(less, np.minimum(less * batch / below, feared)), less
        between = less + (self._filled_in(above) - less) * (batch - below) / (above - below)
        return between, np.minimum(less, between)

    def _filled_in(self, batch: int) -> np.ndarray:
        known = sorted(self._measured[batch].items())
        lengths = [0, *(length for length, _ in known)]
        extra = [0.0, *(math.expm1(each.log_cost) for _, each in known)]
        beyond = np.maximum(self._lengths - lengths[-1], 0) * extra[-1] / lengths[-1]
        return np.interp(self._lengths, lengths, extra) + beyond
