"""What `head --fit` and `evaluate` promise, against data whose truth is known."""

import pytest
import torch
from scipy import stats

from tests.support.heads import ModelDouble
from vllm_ext_ascend.decisions.fitting.quality import advice, quality
from vllm_ext_ascend.decisions.fitting.selection import fit_head

WIDTH = 32


def judged(*groups):
    """Each group is a confidence, and how many answers with it were right and wrong."""
    confidence = torch.tensor([p for p, right, wrong in groups for _ in range(right + wrong)])
    correct = torch.tensor([n < right for _, right, wrong in groups for n in range(right + wrong)])
    targets = torch.arange(len(correct)) % 2
    first = torch.where(correct == (targets == 0), confidence, 1 - confidence)
    return quality(torch.stack([first, 1 - first], 1), targets)


def test_accuracy_and_calibration():
    found = judged((0.95, 20, 0), (0.75, 9, 1), (0.55, 5, 5))
    assert (found.accuracy, found.chance, found.beats_chance) == (34 / 40, 0.5, True)
    assert found.calibration_error == pytest.approx((20 * 0.05 + 10 * 0.15 + 10 * 0.05) / 40)
    wilson = stats.binomtest(34, 40).proportion_ci(method="wilson")
    assert found.interval == pytest.approx(tuple(wilson), abs=1e-4)


@pytest.mark.parametrize("right", range(24, 29))
def test_chance_is_an_exact_binomial_test(right):
    exact = stats.binomtest(right, 40, 0.5, alternative="greater").pvalue
    assert judged((0.75, right, 40 - right)).beats_chance == (exact <= 0.05)


@pytest.mark.parametrize(
    ("groups", "words"),
    [
        ([(0.875, 59, 0)], "threshold 0.875, coverage 100.0%"),
        ([(0.875, 58, 0)], "58 examples are too few; it needs about 59"),
        ([(0.875, 199, 1), (0.625, 120, 80)], "threshold 0.875, coverage 50.0%"),
        ([(0.875, 160, 40)], "even the surest answers are wrong too often"),
        ([(0.875, 11, 9)], "no better than chance"),
    ],
)
def test_advice(groups, words):
    assert words in advice(judged(*groups), sum(right + wrong for _, right, wrong in groups))


def draw(count, signal):
    targets = torch.arange(count) % 2
    return torch.randn(count, WIDTH) + signal / WIDTH**0.5 * targets[:, None], targets


def fit(features, targets):
    # The names and the model's own answer say nothing, but give luck more tries.
    model = ModelDouble(features, rows=torch.randn(2, WIDTH).tolist())
    return fit_head(model, model.examples(targets))


def test_a_threshold_keeps_its_promise_on_new_data():
    torch.manual_seed(0)
    kept = []
    for number in range(100):
        signal = (1, 2.5, 3.5, 5)[number % 4]
        fitted = fit(*draw(20 + 180 * number // 99, signal))
        if (threshold := fitted.quality.threshold) is not None:
            features, targets = draw(5000, signal)
            rows = fitted.classifier
            confidence, answers = (features @ rows.weight.T + rows.bias).softmax(1).max(1)
            kept.append((answers != targets)[confidence >= threshold].float().mean() <= 0.05)
    assert len(kept) >= 15
    assert sum(kept) >= 0.9 * len(kept)


def test_noise_is_not_learnt():
    torch.manual_seed(0)
    found = [fit(*draw(20, 0)).quality for _ in range(100)]
    assert sum(each.beats_chance for each in found) <= 8  # 5, and sampling error.
    assert {each.threshold for each in found} == {None}
