"""A linear classifier for few examples: linear discriminant analysis with shrinkage."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch.nn import functional

FOLDS = 10
ERROR_RATE = 0.05
_SHRINKAGES = (0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 100.0)
_BINS = 10


@dataclass(frozen=True)
class Quality:
    accuracy: float
    calibration_error: float
    # Answers of at least this probability are wrong at most ERROR_RATE of the time.
    threshold: float | None
    coverage: float


@dataclass(frozen=True)
class Classifier:
    """`softmax(features @ weight.T + bias)` gives the classes' probabilities."""

    weight: torch.Tensor
    bias: torch.Tensor
    shrinkage: float
    temperature: float
    held_out: Quality


def fit(features: torch.Tensor, targets: torch.Tensor) -> Classifier:
    """Choose the shrinkage and temperature of least cross-validated log loss, then use all rows.

    `targets` counts the classes from 0, and each must occur twice.
    """
    features, counts = features.double(), targets.bincount()
    prior = (counts / len(targets)).log().double()
    # Dealt out in turn, so that no fold holds a whole class.
    folds = targets.argsort(stable=True).argsort() % FOLDS
    scores = features.new_empty(len(_SHRINKAGES), len(targets), len(counts))
    for fold in folds.unique():
        held = folds == fold
        for score, (weight, bias) in zip(
            scores, _discriminants(features[~held], targets[~held], _SHRINKAGES), strict=True
        ):
            score[held] = functional.linear(features[held], weight, bias)
    tried = [_best_temperature(score, prior, targets) for score in scores]
    best = tried.index(min(tried))
    shrinkage, temperature = _SHRINKAGES[best], tried[best][1]
    ((weight, bias),) = _discriminants(features, targets, [shrinkage])
    held_out = quality((scores[best] / temperature + prior).softmax(1), targets)
    weight, bias = (weight / temperature).float(), (bias / temperature + prior).float()
    return Classifier(weight, bias, shrinkage, temperature, held_out)


def quality(probabilities: torch.Tensor, targets: torch.Tensor) -> Quality:
    confidence, answers = probabilities.double().max(1)
    right = (answers == targets).double()
    bins = (confidence * _BINS).long().clamp(max=_BINS - 1)
    gap = bins.bincount(right - confidence).abs().sum() / len(right)
    confidence, order = confidence.sort(descending=True)
    wrong = (1 - right[order]).cumsum(0)
    # A threshold cannot part answers of equal confidence.
    ends = confidence.unique_consecutive(return_counts=True)[1].cumsum(0)
    kept = max(ends[wrong[ends - 1] <= ERROR_RATE * ends].tolist(), default=0)
    threshold = confidence[kept - 1].item() if kept else None
    return Quality(right.mean().item(), gap.item(), threshold, kept / len(right))


def _discriminants(
    features: torch.Tensor, targets: torch.Tensor, shrinkages: Sequence[float]
) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Yield a weight and a bias for each shrinkage, with the standardisation folded in."""
    center, spread = features.mean(0), features.std(0)
    spread = spread.where(spread > 1e-6 * spread.max(), torch.inf)
    standard, counts = (features - center) / spread, targets.bincount()
    means = standard.new_zeros(len(counts), standard.shape[1]).index_add_(0, targets, standard)
    means /= counts[:, None]
    _, singular, axes = torch.linalg.svd(standard - means[targets], full_matrices=False)
    variances, along = singular**2 / len(targets), means @ axes.T
    for shrinkage in shrinkages:
        # means @ inverse(covariance + shrinkage * identity), with no square matrix.
        rows = means - (along * variances / (variances + shrinkage)) @ axes
        rows /= shrinkage
        weight = rows / spread
        yield weight, -(rows * means).sum(1) / 2 - weight @ center


def _best_temperature(
    scores: torch.Tensor, prior: torch.Tensor, targets: torch.Tensor
) -> tuple[float, float]:
    """Return the least log loss and its temperature, from a coarse grid and then a fine one."""
    # Without smoothing, a few examples that are all right would drive it to zero.
    smoothing = 1 / (len(targets) + 2)

    def attempt(temperature: float) -> tuple[float, float]:
        logits = scores / temperature + prior
        loss = functional.cross_entropy(logits, targets, label_smoothing=smoothing)
        return loss.item(), temperature

    _, coarse = min(attempt(2.0**power) for power in range(-8, 24))
    return min(attempt(coarse * 2 ** (step / 16)) for step in range(-15, 16))
