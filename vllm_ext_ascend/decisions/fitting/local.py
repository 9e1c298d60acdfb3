"""A model in a `vllm.LLM` that has the setting `allow_fitting`."""

from collections.abc import Sequence
from typing import Any

import torch

from vllm_ext_ascend.chat import Chat
from vllm_ext_ascend.decisions.decider import run
from vllm_ext_ascend.decisions.fitting import service
from vllm_ext_ascend.decisions.fitting.examples import Example
from vllm_ext_ascend.decisions.fitting.model import Model, blaming
from vllm_ext_ascend.decisions.fitting.wire import Prompt, Setup, SetupRequest
from vllm_ext_ascend.decisions.questions import Question
from vllm_ext_ascend.decisions.scorer import Scorer
from vllm_ext_ascend.decisions.wording import FittedPrompt


class LocalModel(Model):
    def __init__(self, name: str, llm: Any, template: str | None = None) -> None:
        self.name, self._llm, engine = name, llm, llm.llm_engine
        self._scorer = Scorer(engine.vllm_config, Chat.of_renderer(engine.renderer, template))
        run(llm, self._scorer.start())

    def setup(self, request: SetupRequest) -> Setup:
        return run(self._llm, service.setup(self._scorer, request))

    def states(self, prompt: Prompt, examples: Sequence[Example]) -> torch.Tensor:
        fitted, encoded = FittedPrompt(self._scorer.chat.tokenizer, prompt.wording()), []
        for example in examples:
            with blaming(example):
                encoded.append(service.encode(self._scorer, fitted, example.text))
        return run(self._llm, service.states(self._scorer, encoded))

    def answers(self, question: Question, method: str, examples: Sequence[Example]) -> torch.Tensor:
        plans = []
        for example in examples:
            with blaming(example):
                plans.append(self._scorer.plan(example.text, [question], method))
        scores = run(self._llm, self._scorer.score(plans))
        return torch.tensor([answer.probabilities for (answer,) in scores.answers])
