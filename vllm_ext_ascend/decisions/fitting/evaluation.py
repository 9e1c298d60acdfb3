"""Try every method on labelled examples."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from vllm_ext_ascend.decisions.fitting.examples import Example
from vllm_ext_ascend.decisions.fitting.model import FittingIsOff, Model, in_batches
from vllm_ext_ascend.decisions.fitting.quality import Quality, quality
from vllm_ext_ascend.decisions.fitting.selection import Fitted, fit_head
from vllm_ext_ascend.decisions.questions import Refusal, for_classes

METHODS = ("text", "labels", "head")


@dataclass(frozen=True)
class Trial:
    method: str
    quality: Quality | None = None
    decisions_per_second: float | None = None
    refusal: str | None = None  # Why the method cannot take this task.


def evaluate(
    model: Model, examples: Sequence[Example], question: str, needs_head: bool
) -> tuple[list[Trial], Fitted | None]:
    try:
        fitted = fit_head(model, examples, question, rivals=len(METHODS))
        head = Trial("head", fitted.quality, fitted.decisions_per_second)
    except FittingIsOff as error:
        if needs_head:
            raise
        fitted, head = None, Trial("head", refusal=str(error))
    return [*(_ask(model, method, examples, question) for method in METHODS[:-1]), head], fitted


def _ask(model: Model, method: str, examples: Sequence[Example], text: str) -> Trial:
    try:
        question, classes = for_classes(text, sorted({example.label for example in examples}))
        ask = functools.partial(model.answers, question, method)
        probabilities, speed = in_batches(method, ask, examples)
    except Refusal as error:
        return Trial(method, refusal=str(error))
    targets = torch.tensor([classes.index(example.label) for example in examples])
    return Trial(method, quality(probabilities, targets, len(METHODS)), speed)
