"""Fit a head in each wording, and keep the one that validates best."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from vllm_ext_ascend.errors import InputError
from vllm_ext_ascend.head import classifier
from vllm_ext_ascend.head.examples import Example, sample
from vllm_ext_ascend.head.quality import Quality, quality
from vllm_ext_ascend.head.wording import FittedPrompt, Wording

# Wordings are compared on about this many examples, and at least this many of each class.
_TRIAL, _TRIAL_A_CLASS = 200, 4
# Cross-validation's answers are not independent, and also chose the shrinkage. On random labels
# this factor brings the share of heads that pass for better than chance down to the stated 5%.
_LUCK = 6


class Prompts(NamedTuple):
    """The tokens of each example in one wording, and of each class's name, in sorted order."""

    wording: Wording
    examples: list[list[int]]
    names: list[list[int]]


@dataclass(frozen=True)
class Fitted:
    wording: Wording
    classes: list[str]
    classifier: classifier.Classifier
    quality: Quality


def name_examples(examples: Sequence[Example]) -> list[Example]:
    """Return each class's name, in words, as an example of it. They are in sorted order."""
    places = {example.label: example.place for example in reversed(examples)}
    return [
        Example(label.replace("_", " "), label, f"the label of {place}")
        for label, place in sorted(places.items())
    ]


def encode_examples(
    tokenizer: Any, wordings: Sequence[Wording], examples: Sequence[Example], context: int | None
) -> list[Prompts]:
    names = name_examples(examples)

    def encode(frame: FittedPrompt, example: Example) -> list[int]:
        ids = frame.encode(example.text)
        if context and len(ids) >= context:
            raise InputError(
                f"{example.place}, gives a prompt of {len(ids)} tokens, but the model has "
                f"room for {context - 1}; shorten it"
            )
        return ids

    frames = [FittedPrompt(tokenizer, wording) for wording in wordings]
    return [
        Prompts(wording, [encode(frame, e) for e in examples], [encode(frame, n) for n in names])
        for wording, frame in zip(wordings, frames, strict=True)
    ]


def fit_best(
    prompts: Sequence[Prompts],
    examples: Sequence[Example],
    read: Callable[[list[list[int]]], torch.Tensor],
    rivals: int = 1,
) -> Fitted:
    """`read` gives prompts' last hidden states. The head will be one of `rivals` methods."""
    classes = {name: number for number, name in enumerate(sorted({e.label for e in examples}))}
    targets = torch.tensor([classes[example.label] for example in examples])

    def features(encoded: list[list[int]]) -> torch.Tensor:
        states = read(encoded)
        if not states.isfinite().all():
            raise InputError("the model's hidden states are not finite; restore the checkpoint")
        return states

    everything = range(len(examples))
    trial = sample(examples, _TRIAL, _TRIAL_A_CLASS) if len(prompts) > 1 else list(everything)
    states = [
        features([each.examples[place] for place in trial] + each.names).split(len(trial))
        for each in prompts
    ]
    fits = [classifier.fit(tried, targets[trial], names) for tried, names in states]
    best = min(range(len(fits)), key=lambda i: fits[i].loss)
    chosen, (tried, names), fitted = prompts[best], states[best], fits[best]
    if rest := sorted({*everything} - {*trial}):
        rows = torch.cat([tried, features([chosen.examples[place] for place in rest])])
        fitted = classifier.fit(rows[torch.tensor(trial + rest).argsort()], targets, names)
    found = quality(fitted.held_out, targets, rivals * len(prompts) * _LUCK)
    return Fitted(chosen.wording, list(classes), fitted, found)
