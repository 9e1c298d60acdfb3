"""Try every method on labelled examples, through an engine that can read hidden states."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, get_args

import torch
from tqdm import tqdm

from vllm_ext_ascend.chat import Chat
from vllm_ext_ascend.decisions import questions
from vllm_ext_ascend.decisions.decider import run
from vllm_ext_ascend.decisions.methods import SYNONYMS, ByFittedHead
from vllm_ext_ascend.decisions.questions import MethodName, Question, Refusal
from vllm_ext_ascend.decisions.reads import hidden_states
from vllm_ext_ascend.decisions.scorer import Scorer
from vllm_ext_ascend.errors import InputError
from vllm_ext_ascend.head import selection, spec, wording
from vllm_ext_ascend.head.examples import Example
from vllm_ext_ascend.head.quality import Quality, quality

METHODS = (*sorted(get_args(MethodName), reverse=True), ByFittedHead.name)
_AT_ONCE = 16


@dataclass(frozen=True)
class Trial:
    method: str
    quality: Quality | None = None
    decisions_per_second: float | None = None
    refusal: str | None = None  # Why the method cannot take this task.


def evaluate(
    llm: Any, examples: Sequence[Example], question: str, template: str | None = None
) -> list[Trial]:
    config, chat = llm.llm_engine.vllm_config, Chat.of_renderer(llm.llm_engine.renderer, template)
    try:
        marks = chat.marks()
    except InputError:  # The other methods will say why.
        marks = None
    wordings = wording.candidates(chat.tokenizer, question, marks)
    context = config.model_config.max_model_len
    prompts = selection.encode_examples(chat.tokenizer, wordings, examples, context)
    trials = []
    for method in METHODS[:-1]:
        try:
            scorer = Scorer(config, chat)
            run(llm, scorer.start())
            trials.append(_ask(llm, scorer, method, examples, question))
        except InputError as error:
            trials.append(Trial(method, refusal=str(error)))
    return [*trials, _fit(llm, prompts, examples)]


def _ask(llm: Any, scorer: Scorer, method: str, examples: Sequence[Example], text: str) -> Trial:
    question, classes = _question(text, sorted({example.label for example in examples}))
    plans, found = [], []
    for example in examples:
        try:
            plans.append(scorer.plan(example.text, [question], method))
        except Refusal as error:
            raise Refusal(f"{example.place}: {error}" if plans else str(error)) from None
    with tqdm(total=len(plans), desc=method, unit="example") as bar:
        # The first also pays for what a server does once, such as the priors.
        found += run(llm, scorer.score(plans[:1])).answers
        bar.update()
        start = time.perf_counter()
        for first in range(1, len(plans), _AT_ONCE):
            found += run(llm, scorer.score(plans[first : first + _AT_ONCE])).answers
            bar.update(len(found) - bar.n)
    speed = (len(plans) - 1) / (time.perf_counter() - start)
    probabilities = torch.tensor([answer.probabilities for (answer,) in found])
    targets = torch.tensor([classes.index(example.label) for example in examples])
    return Trial(method, quality(probabilities, targets, len(METHODS)), speed)


def _question(text: str, classes: list[str]) -> tuple[Question, list[str]]:
    """Return the question as `/v1/systemone` would ask it, and the class of each option."""
    yes, no = ([name for name in classes if name.casefold() in words] for words in SYNONYMS)
    if len(classes) == 2 and yes and no:
        return questions.yes_or_no(text), yes + no
    return questions.choice(text, [(name, "") for name in classes], ordered=False), classes


def _fit(llm: Any, prompts: list[selection.Prompts], examples: Sequence[Example]) -> Trial:
    width, seconds = spec.width_of(llm.model_config), {}

    def read(some: list[list[int]]) -> torch.Tensor:
        states = []
        with tqdm(total=len(some), desc=ByFittedHead.name, unit="example") as bar:
            for first in range(0, len(some), _AT_ONCE):
                batch, start = some[first : first + _AT_ONCE], time.perf_counter()
                states.append(run(llm, hidden_states(batch, width)))
                seconds.update(
                    dict.fromkeys(map(id, batch), (time.perf_counter() - start) / len(batch))
                )
                bar.update(len(batch))
        return torch.cat(states)

    fitted = selection.fit_best(prompts, examples, read, len(METHODS))
    chosen = next(each.examples for each in prompts if each.wording is fitted.wording)
    speed = len(chosen) / sum(seconds[id(ids)] for ids in chosen)
    return Trial(ByFittedHead.name, fitted.quality, speed)
