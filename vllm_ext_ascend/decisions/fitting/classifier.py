"""A linear classifier for few examples, which starts from the model's own answer.

It mixes that answer with linear discriminant analysis. Few examples cannot tell which settings
are best, so all are averaged, each by how well it validates.
"""

import bisect
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch.nn import functional

FOLDS = 10
_Linear = tuple[torch.Tensor, torch.Tensor]  # A weight and a bias.
_TEMPERATURES = [2 ** (step / 16) for step in range(-9 * 16, 24 * 16)]


class _Form(NamedTuple):
    shrinkage: float
    # Make the whitened class means equally long. With few examples, their lengths are mostly noise.
    level: bool


_FORMS = [
    _Form(*each)
    for each in itertools.product((0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 100.0), (False, True))
]


# The shares of the discriminant, of the model's answer as it differs from the examples' mean, and
# of that answer as it differs from the one with no state.
_MIXTURES = torch.tensor(
    [
        [1 - own, own * (1 - plain), own * plain]
        for own in (0, 0.25, 0.5, 0.75, 1)
        for plain in (0, 0.5, 1)
    ]
)
# The last of those has learnt nothing from the examples, so it starts this many log odds ahead.
_HEAD_START = 2


class OwnAnswer(NamedTuple):
    rows: torch.Tensor  # Those of the output layer, one for each class.
    blank: torch.Tensor  # The features of a prompt with no state.


@dataclass(frozen=True)
class Classifier:
    """`softmax(features @ weight.T + bias)` gives the classes' probabilities."""

    weight: torch.Tensor
    bias: torch.Tensor
    own_share: float  # Of the model's own answer.
    held_out: torch.Tensor  # Each example's probabilities, from the folds without it.


def fit(
    features: torch.Tensor,
    targets: torch.Tensor,
    names: torch.Tensor | None = None,
    own: OwnAnswer | None = None,
) -> Classifier:
    """`targets` counts the classes from 0, and each must occur twice.

    `names` has the features of each class's name, which may count as one more example of it.
    """
    features, judge = features.double(), _Judge(targets)

    def discriminant(extra: torch.Tensor) -> torch.Tensor:
        def train(rows: torch.Tensor) -> Iterator[_Linear]:
            classes = torch.cat([targets[rows], torch.arange(len(extra))])
            return _discriminants(torch.cat([features[rows], extra.double()]), classes, _FORMS)

        return judge.average(_validate(train, features, targets))

    extras = [features[:0]] if names is None else [features[:0], names]
    best, own_share = judge.average(torch.stack([*map(discriminant, extras)])), 0.0
    if own is not None and len(own.rows.unique(dim=0)) > 1:
        weight = own.rows.double() - own.rows.double().mean(0)

        def train(rows: torch.Tensor) -> Iterator[_Linear]:
            center = _class_means(features[rows], targets[rows]).mean(0)
            return ((weight, -weight @ origin) for origin in (center, own.blank.double()))

        answers = _validate(train, features, targets)
        parts = torch.stack([best / judge.spread(best), *(answers / judge.spread(answers[0]))])
        mixed = torch.tensordot(_MIXTURES, parts, 1)
        # Log loss says little of a few answers that are all sure, so the wrong ones count too.
        losses, wrong = judge.costs(mixed)
        shares = judge.shares(losses / 2 + wrong, len(best), _HEAD_START * _MIXTURES[:, 2])
        best, own_share = _mix(shares, mixed), 1 - (shares[-1] @ _MIXTURES[:, 0]).item()
    held_out, weight, bias = (best / judge.temperature(best)).split(
        [len(targets), features.shape[1], 1]
    )
    probabilities = (held_out.double() + judge.prior).softmax(1)
    return Classifier(weight.T, bias[0] + judge.prior, own_share, probabilities)


def _validate(
    train: Callable[[torch.Tensor], Iterable[_Linear]],
    features: torch.Tensor,
    targets: torch.Tensor,
) -> torch.Tensor:
    """Return a matrix for each classifier that `train` yields, with a column for each class.

    Its rows are the examples' held-out scores, then the weights and then the bias from all the
    examples. A weighted sum of such matrices is therefore that of the summed classifiers.
    """
    folds = _folds(targets)
    blank = torch.zeros(len(targets), int(targets.max()) + 1)
    found = torch.stack(
        [torch.cat([blank, w.T.float(), b[None].float()]) for w, b in train(folds >= 0)]
    )
    for fold in folds.unique():
        held = folds == fold
        for matrix, (weight, bias) in zip(found, train(~held), strict=True):
            matrix[: len(targets)][held] = functional.linear(features[held], weight, bias).float()
    return found


class _Judge:
    """Weighs the matrices of `_validate` by their held-out scores."""

    def __init__(self, targets: torch.Tensor) -> None:
        self._targets, self.prior = targets, (targets.bincount() / len(targets)).log()

    def spread(self, matrix: torch.Tensor) -> torch.Tensor:
        return matrix[: len(self._targets)].var(1, correction=0).mean().sqrt().clamp(min=1e-12)

    def average(self, matrices: torch.Tensor) -> torch.Tensor:
        spreads = torch.stack([*map(self.spread, matrices)])
        return _mix(self.shares(self.costs(matrices)[0], matrices.shape[1]) / spreads, matrices)

    def costs(self, matrices: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Return each example's log loss and whether its answer is wrong, by example and matrix."""
        losses, wrong = [], []
        for matrix in matrices:
            logits = matrix[: len(self._targets)] / self.temperature(matrix) + self.prior
            losses.append(self._losses(logits))
            wrong.append(logits.argmax(1) != self._targets)
        return torch.stack(losses, 1), torch.stack(wrong, 1)

    def shares(
        self, costs: torch.Tensor, rows: int, lead: torch.Tensor | float = 0
    ) -> torch.Tensor:
        """Return each matrix's share of each row. A fold has no say in the shares of its own."""
        folds = _folds(self._targets)
        by_fold = costs.new_zeros(FOLDS, costs.shape[1]).index_add_(0, folds, costs)
        unheard = functional.pad(by_fold[folds], (0, 0, 0, rows - len(folds)))
        return (lead - costs.sum(0) + unheard).softmax(1)

    def temperature(self, matrix: torch.Tensor) -> float:
        """Return the one of least log loss, which is convex in 1 / temperature."""
        scores = matrix[: len(self._targets)].double()

        @functools.cache
        def loss(place: int) -> float:
            return self._losses(scores / _TEMPERATURES[place] + self.prior).sum().item()

        places = range(len(_TEMPERATURES) - 1)
        best = bisect.bisect_left(places, True, key=lambda place: loss(place) <= loss(place + 1))
        return _TEMPERATURES[best]

    def _losses(self, logits: torch.Tensor) -> torch.Tensor:
        # Without smoothing, a few examples that are all right would drive the temperature to zero.
        smoothing = 1 / (len(logits) + 2)
        return functional.cross_entropy(
            logits, self._targets, reduction="none", label_smoothing=smoothing
        )


def _mix(shares: torch.Tensor, matrices: torch.Tensor) -> torch.Tensor:
    return torch.einsum("rm,mrc->rc", shares, matrices)


def _folds(targets: torch.Tensor) -> torch.Tensor:
    """Deal the examples out in turn, so that no fold holds a whole class."""
    return targets.argsort(stable=True).argsort() % FOLDS


def _class_means(features: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    counts = targets.bincount()
    sums = features.new_zeros(len(counts), features.shape[1]).index_add_(0, targets, features)
    return sums / counts[:, None]


def _discriminants(
    features: torch.Tensor, targets: torch.Tensor, forms: Sequence[_Form]
) -> Iterator[_Linear]:
    """Yield a weight and a bias for each form, with the standardisation folded in."""
    spread, means = features.std(0), _class_means(features, targets)
    spread = spread.where(spread > 1e-6 * spread.max(), torch.inf)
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
