"""What answers to labelled examples say about answers to new ones."""

import math
from dataclasses import dataclass

import torch

ERROR_RATE = 0.05
CONFIDENCE = 0.95
# The fewest answers, all right, that a higher error rate would be too unlikely to give.
FEWEST = math.ceil(math.log(1 - CONFIDENCE) / math.log(1 - ERROR_RATE))
_Z = 1.96  # For an interval of that confidence.
_BINS = 10
_STEP = 0.8  # Each threshold that is tried keeps this share of the last one's answers.


@dataclass(frozen=True)
class Quality:
    accuracy: float
    interval: tuple[float, float]
    calibration_error: float
    chance: float  # The accuracy of always giving the commonest class.
    beats_chance: bool
    # With CONFIDENCE, new answers of at least this probability are wrong at most ERROR_RATE of
    # the time. `coverage` is their share.
    threshold: float | None
    coverage: float
    # Without a threshold: how many examples would give one, if they were answered as these were.
    examples_needed: int | None


def quality(probabilities: torch.Tensor, targets: torch.Tensor, rivals: int = 1) -> Quality:
    """Judge answers that were given without their labels. The best of `rivals` is luckier."""
    confidence, answers = probabilities.double().max(1)
    right, count = (answers == targets).double(), len(targets)
    bins = (confidence * _BINS).long().clamp(max=_BINS - 1)
    gap = bins.bincount(right - confidence).abs().sum().item() / count
    accuracy, chance = right.mean().item(), targets.bincount().max().item() / count
    luck = _at_most(count - int(right.sum()), count, 1 - chance)
    beats_chance = luck <= (1 - CONFIDENCE) / rivals

    def above(size: int) -> tuple[float, int, int]:
        """Return the printed threshold that keeps the `size` surest, its errors and answers."""
        threshold = math.floor(confidence.topk(size).values[-1].item() * 1000) / 1000
        kept = right[confidence >= threshold]
        return threshold, len(kept) - int(kept.sum()), len(kept)

    # Each is an exact binomial test, and they share the risk (Bonferroni).
    tried = [above(size) for size in _sizes(count, FEWEST)]
    sound = [(t, kept) for t, wrong, kept in tried if _proves(wrong, kept, len(tried))]
    threshold, kept = sound[0] if sound else (None, 0)
    needed = None
    if threshold is None and beats_chance:
        needed = _needed(count, [above(size)[1:] for size in _sizes(count, math.ceil(count / 4))])
    spread = interval(accuracy, count)
    return Quality(accuracy, spread, gap, chance, beats_chance, threshold, kept / count, needed)


def advice(found: Quality, examples: int) -> str:
    """Say in one line how far the answers can be trusted."""
    if not found.beats_chance:
        return (
            "no better than chance, as far as these examples show; try more of them, another "
            "--question or a larger model"
        )
    start = f"for {ERROR_RATE:.0%} errors, with {CONFIDENCE:.0%} confidence:"
    if found.threshold is not None:
        return f"{start} threshold {found.threshold:.3f}, coverage {found.coverage:.1%}"
    if needed := found.examples_needed:
        return f"{start} {examples} examples are too few; it needs about {needed} or more"
    more = f"; it needs at least {FEWEST} examples, and more right" if examples < FEWEST else ""
    return f"{start} none, as even the surest answers are wrong too often{more}"


def interval(share: float, count: int) -> tuple[float, float]:
    """Return Wilson's score interval."""
    pull = _Z**2 / count
    half = math.sqrt(pull * share * (1 - share) + pull**2 / 4)
    return max(0, (share + pull / 2 - half) / (1 + pull)), min(
        1, (share + pull / 2 + half) / (1 + pull)
    )


def _sizes(count: int, least: int) -> list[int]:
    sizes = []
    while count >= least:
        sizes.append(count)
        count = int(count * _STEP)
    return sizes


def _proves(wrong: int, answers: int, tests: int) -> bool:
    return _at_most(wrong, answers, ERROR_RATE) <= (1 - CONFIDENCE) / tests


def _needed(count: int, outcomes: list[tuple[int, int]]) -> int | None:
    """Scale the errors and answers above each threshold up, until one would prove its promise."""
    size = max(FEWEST, count + 1)
    while size <= 100 * max(count, FEWEST):
        scale, tests = size / count, len(_sizes(size, FEWEST))
        if any(_proves(math.ceil(w * scale), round(n * scale), tests) for w, n in outcomes):
            return size
        size = math.ceil(size / _STEP)
    return None


def _at_most(events: int, trials: int, rate: float) -> float:
    """Return the binomial distribution's lower tail."""
    counts = torch.arange(min(events, trials) + 1, dtype=torch.float64)
    binomial = torch.distributions.Binomial(trials, torch.tensor(rate, dtype=torch.float64))
    return binomial.log_prob(counts).exp().sum().item()
