"""Fit a head in each wording, and keep the one that validates best."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch

from vllm_ext_ascend.errors import InputError
from vllm_ext_ascend.head import classifier
from vllm_ext_ascend.head.examples import Example, sample
from vllm_ext_ascend.head.quality import Quality, quality
from vllm_ext_ascend.head.wording import FittedPrompt, Wording

# Each wording with every example's tokens in it.
Prompts: TypeAlias = list[tuple[Wording, list[list[int]]]]
# Wordings are compared on about this many examples, and at least this many of each class.
_TRIAL, _TRIAL_A_CLASS = 200, 4
# Cross-validation's answers are not independent, and also chose the shrinkage. On random labels
# this factor brings the share of heads that pass for better than chance down to the stated 5%.
_LUCK = 6


@dataclass(frozen=True)
class Fitted:
    wording: Wording
    classes: list[str]
    classifier: classifier.Classifier
    quality: Quality


def encode_examples(
    tokenizer: Any, wordings: Sequence[Wording], examples: Sequence[Example], context: int | None
) -> Prompts:
    prompts: Prompts = []
    for wording in wordings:
        frame = FittedPrompt(tokenizer, wording)
        prompts.append((wording, [frame.encode(example.text) for example in examples]))
        for example, ids in zip(examples, prompts[-1][1], strict=True):
            if context and len(ids) >= context:
                raise InputError(
                    f"{example.place}, gives a prompt of {len(ids)} tokens, but the model has "
                    f"room for {context - 1}; shorten it"
                )
    return prompts


def fit_best(
    prompts: Prompts,
    examples: Sequence[Example],
    read: Callable[[list[list[int]]], torch.Tensor],
    rivals: int = 1,
) -> Fitted:
    """`read` gives prompts' last hidden states. The head will be one of `rivals` methods."""
    classes = {name: number for number, name in enumerate(sorted({e.label for e in examples}))}
    targets = torch.tensor([classes[example.label] for example in examples])

    def features(encoded: list[list[int]], places: Sequence[int]) -> torch.Tensor:
        states = read([encoded[place] for place in places])
        if not states.isfinite().all():
            raise InputError("the model's hidden states are not finite; restore the checkpoint")
        return states

    everything = range(len(examples))
    trial = sample(examples, _TRIAL, _TRIAL_A_CLASS) if len(prompts) > 1 else list(everything)
    states = [features(encoded, trial) for _, encoded in prompts]
    fits = [classifier.fit(each, targets[trial]) for each in states]
    best = min(range(len(fits)), key=lambda i: fits[i].loss)
    (wording, encoded), fitted = prompts[best], fits[best]
    if rest := sorted({*everything} - {*trial}):
        order = torch.tensor(trial + rest).argsort()
        fitted = classifier.fit(torch.cat([states[best], features(encoded, rest)])[order], targets)
    found = quality(fitted.held_out, targets, rivals * len(prompts) * _LUCK)
    return Fitted(wording, list(classes), fitted, found)
