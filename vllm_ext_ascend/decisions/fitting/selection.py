"""Fit a head in the preferred prompt, unless another is clearly better."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from vllm_ext_ascend.decisions.fitting import classifier
from vllm_ext_ascend.decisions.fitting.examples import Example, sample
from vllm_ext_ascend.decisions.fitting.model import Model, in_batches
from vllm_ext_ascend.decisions.fitting.quality import Quality, advice, quality
from vllm_ext_ascend.decisions.fitting.wire import Prompt, Setup, SetupRequest
from vllm_ext_ascend.decisions.questions import NO_STATE
from vllm_ext_ascend.head.file import Fingerprint, Wording, write_fitted_head

# Prompts are compared on about this many examples, and at least this many of each class.
_TRIAL, _TRIAL_A_CLASS = 200, 4
# Cross-validation's answers are not independent, and also weighed the settings. On random labels
# this factor brings the share of heads that pass for better than chance down to the stated 5%.
_LUCK = 6


@dataclass(frozen=True)
class Fitted:
    wording: Wording
    classes: list[str]
    classifier: classifier.Classifier
    quality: Quality
    decisions_per_second: float
    setup: Setup

    def save(self, path: Path) -> None:
        fingerprint = Fingerprint(self.setup.probes, torch.tensor(self.setup.probe_states))
        write_fitted_head(
            path,
            self.classifier.weight,
            self.classifier.bias,
            self.classes,
            self.wording,
            fingerprint,
            self.setup.vocab_size,
            self.quality.threshold,
        )

    def report(self, path: Path) -> str:
        found, examples = self.quality, len(self.classifier.held_out)
        low, high = found.interval
        return (
            f"Wrote {path}: {len(self.classes)} classes, from {examples} examples\n"
            f"Prompt: {self.wording}\n"
            f"Cross-validated, with {self.classifier.own_share:.0%} of the model's own answer:\n"
            f"  accuracy {found.accuracy:.1%}, calibration error {found.calibration_error:.3f}\n"
            f"  the accuracy's interval is {low:.1%} to {high:.1%}; chance is {found.chance:.1%}\n"
            f"  {advice(found, examples)}"
        )


def name_examples(examples: Sequence[Example]) -> list[Example]:
    """Return each class's name, in words, as an example of it. They are in sorted order."""
    places = {example.label: example.place for example in reversed(examples)}
    return [
        Example(label.replace("_", " "), label, f"the label of {place}")
        for label, place in sorted(places.items())
    ]


def fit_head(
    model: Model,
    examples: Sequence[Example],
    question: str | None = None,
    prompt: str | None = None,
    rivals: int = 1,
) -> Fitted:
    """The head will be one of `rivals` methods."""
    names = name_examples(examples)
    classes = {name.label: number for number, name in enumerate(names)}
    targets = torch.tensor([classes[example.label] for example in examples])
    setup = model.setup(SetupRequest(classes=list(classes), question=question, prompt=prompt))
    extras = [*names, Example(NO_STATE, "", "the prompt")]

    def read(prompt: Prompt, some: Sequence[Example]) -> tuple[torch.Tensor, float]:
        return in_batches("head", functools.partial(model.states, prompt), some)

    def fit(states: torch.Tensor, targets: torch.Tensor) -> classifier.Classifier:
        features, named, (blank,) = states.split([len(targets), len(names), 1])
        own = classifier.OwnAnswer(torch.tensor(setup.rows), blank) if setup.rows else None
        return classifier.fit(features, targets, named, own)

    everything = list(range(len(examples)))
    trial = sample(examples, _TRIAL, _TRIAL_A_CLASS) if len(setup.prompts) > 1 else everything
    tried = [read(each, [examples[place] for place in trial] + extras) for each in setup.prompts]
    fits = [fit(states, targets[trial]) for states, _ in tried]
    best = _clearly_best(fits, targets[trial])
    chosen, (states, speed), fitted = setup.prompts[best], tried[best], fits[best]
    if rest := sorted({*everything} - {*trial}):
        rows = torch.cat([read(chosen, [examples[place] for place in rest])[0], states])
        rows[: len(examples)] = rows[torch.tensor(rest + trial).argsort()]
        fitted = fit(rows, targets)
    found = quality(fitted.held_out, targets, rivals * len(setup.prompts) * _LUCK)
    return Fitted(chosen.wording(), list(classes), fitted, found, speed, setup)


def _clearly_best(fits: Sequence[classifier.Classifier], targets: torch.Tensor) -> int:
    """To replace the first, another must lower the log loss by two standard errors."""
    right = torch.stack([each.held_out[range(len(targets)), targets] for each in fits])
    gains = (right.clamp(min=1e-12) / right[0].clamp(min=1e-12)).log()
    return int((gains.mean(1) - 2 * gains.std(1) / len(targets) ** 0.5).argmax())
