"""A linear classifier for few examples: linear discriminant analysis with shrinkage."""

import bisect
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch.nn import functional

FOLDS = 10
_TEMPERATURES = [2 ** (step / 16) for step in range(-9 * 16, 24 * 16)]


class _Form(NamedTuple):
    shrinkage: float
    # Make the whitened class means equally long. With few examples, their lengths are mostly noise.
    level: bool


_FORMS = [
    _Form(*each)
    for each in itertools.product((0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 100.0), (False, True))
]


@dataclass(frozen=True)
class Classifier:
    """`softmax(features @ weight.T + bias)` gives the classes' probabilities."""

    weight: torch.Tensor
    bias: torch.Tensor
    shrinkage: float
    temperature: float
    held_out: torch.Tensor  # Each example's probabilities, from the folds without it.
    loss: float  # Their log loss.


def fit(
    features: torch.Tensor, targets: torch.Tensor, names: torch.Tensor | None = None
) -> Classifier:
    """Choose every setting by cross-validated log loss, then use all rows.

    `targets` counts the classes from 0, and each must occur twice. `names` has the features of each
    class's name, which counts as one more example of it if that validates better.
    """
    extras = [features[:0]] if names is None else [features[:0], names]
    fits = (_fit(features.double(), targets, extra.double()) for extra in extras)
    return min(fits, key=lambda each: each.loss)


def _fit(features: torch.Tensor, targets: torch.Tensor, names: torch.Tensor) -> Classifier:
    """The names are in every fold's training rows, and are never judged."""

    def train(rows: torch.Tensor, forms: Sequence[_Form]) -> Iterator[tuple[torch.Tensor, ...]]:
        classes = torch.cat([targets[rows], torch.arange(len(names))])
        return _discriminants(torch.cat([features[rows], names]), classes, forms)

    prior = (targets.bincount() / len(targets)).log().double()
    # Dealt out in turn, so that no fold holds a whole class.
    folds = targets.argsort(stable=True).argsort() % FOLDS
    scores = torch.empty(len(_FORMS), len(targets), len(prior), dtype=torch.float32)
    for fold in folds.unique():
        held = folds == fold
        for score, (weight, bias) in zip(scores, train(~held, _FORMS), strict=True):
            score[held] = functional.linear(features[held], weight, bias).float()
    tried = [_best_temperature(score.double(), prior, targets) for score in scores]
    best = tried.index(min(tried))
    form, (loss, temperature) = _FORMS[best], tried[best]
    ((weight, bias),) = train(torch.arange(len(targets)), [form])
    held_out = (scores[best].double() / temperature + prior).softmax(1)
    weight, bias = (weight / temperature).float(), (bias / temperature + prior).float()
    return Classifier(weight, bias, form.shrinkage, temperature, held_out, loss)


def _discriminants(
    features: torch.Tensor, targets: torch.Tensor, forms: Sequence[_Form]
) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Yield a weight and a bias for each form, with the standardisation folded in."""
    spread, counts = features.std(0), targets.bincount()
    spread = spread.where(spread > 1e-6 * spread.max(), torch.inf)
    means = features.new_zeros(len(counts), len(spread)).index_add_(0, targets, features)
    means /= counts[:, None]
    _, singular, axes = torch.linalg.svd((features - means[targets]) / spread, full_matrices=False)
    center = means.mean(0)
    means = (means - center) / spread
    variances, along = singular**2 / len(targets), means @ axes.T
    for shrinkage, level in forms:
        # means @ inverse(covariance + shrinkage * identity), with no square matrix.
        rows = (means - (along * variances / (variances + shrinkage)) @ axes) / shrinkage
        squares = (rows * means).sum(1)
        if level:
            lengths = squares.clamp(min=1e-12).sqrt()
            rows, squares = rows * (lengths.mean() / lengths)[:, None], torch.zeros_like(squares)
        weight = rows / spread
        yield weight, -squares / 2 - weight @ center


def _best_temperature(
    scores: torch.Tensor, prior: torch.Tensor, targets: torch.Tensor
) -> tuple[float, float]:
    """Return the least log loss and its temperature. The loss is convex in 1 / temperature."""
    # Without smoothing, a few examples that are all right would drive it to zero.
    smoothing = 1 / (len(targets) + 2)

    def loss(place: int) -> float:
        logits = scores / _TEMPERATURES[place] + prior
        return functional.cross_entropy(logits, targets, label_smoothing=smoothing).item()

    places = range(len(_TEMPERATURES) - 1)
    best = bisect.bisect_left(places, True, key=lambda place: loss(place) <= loss(place + 1))
    return loss(best), _TEMPERATURES[best]
