"""A linear classifier for few examples: linear discriminant analysis with shrinkage."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch.nn import functional

FOLDS = 10
_SHRINKAGES = (0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 100.0)


@dataclass(frozen=True)
class Classifier:
    """`softmax(features @ weight.T + bias)` gives the classes' probabilities."""

    weight: torch.Tensor
    bias: torch.Tensor
    shrinkage: float
    temperature: float
    held_out: torch.Tensor  # Each example's probabilities, from the folds without it.
    loss: float  # Their log loss.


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
    held_out = (scores[best] / temperature + prior).softmax(1)
    weight, bias = (weight / temperature).float(), (bias / temperature + prior).float()
    return Classifier(weight, bias, shrinkage, temperature, held_out, tried[best][0])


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
