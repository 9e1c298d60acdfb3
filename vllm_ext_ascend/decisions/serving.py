"""Run the scorer on a server's engine."""

import asyncio
import contextlib
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from fastapi import HTTPException, Request
from vllm.engine.protocol import EngineClient
from vllm.entrypoints.serve.engine.serving import BaseServing
from vllm.exceptions import VLLMValidationError
from vllm.inputs import tokens_input

from vllm_ext_ascend.decisions.questions import Question, Refusal
from vllm_ext_ascend.decisions.reads import Read, Reading
from vllm_ext_ascend.decisions.scorer import Plan, Scorer, Scores

# What typesafe-sdk asks for unless it is told otherwise.
SDK_MODEL = "jev-latest"
# Shorter text is tokenized faster than it could be handed to a thread.
_INLINE_CHARACTERS = 4096
_READS_IN_FLIGHT = 256


@dataclass(frozen=True)
class Decided:
    model: str
    probabilities: list[list[float]]  # By question and option.
    input_tokens: int
    cached_tokens: int


class Decisions(BaseServing):
    def __init__(self, engine: EngineClient, models: Any, scorer: Scorer) -> None:
        super().__init__(models, engine.model_config)
        self._engine, self.scorer = engine, scorer

    @staticmethod
    def of(request: Request) -> "Decisions":
        decisions = request.app.state.ext_ascend_decisions
        if isinstance(decisions, str):
            raise VLLMValidationError(decisions)
        return decisions

    async def decide(
        self,
        state: str,
        questions: Sequence[Question],
        method: str | None,
        model: str | None,
        salt: str | None = None,
        priority: int = 0,
    ) -> Decided:
        lora = await self._adapter(model)
        size = sum(len(state) + len(q.instructions) + sum(map(len, q.texts)) for q in questions)
        if size > _INLINE_CHARACTERS or sum(len(q.texts) for q in questions) > 16:
            plan = await asyncio.to_thread(self.scorer.plan, state, questions, method)
        else:
            plan = self.scorer.plan(state, questions, method)
        scores = await self._score(plan, lora, salt, priority)
        name = self.models.model_name(lora)
        return Decided(name, scores.probabilities[0], scores.input_tokens, scores.cached_tokens)

    async def warm_up(self) -> None:
        """Have vLLM compile what it needs for logprobs now, for one request and for several."""
        options = self.scorer.classes[:2] or ["yes", "not at all"]
        for method in self.scorer.methods:
            for count in (1, 2):
                questions = [Question("?" * n, options, options, True, 1) for n in range(count)]
                with contextlib.suppress(Refusal):  # A tiny context, or a head of one row.
                    await self.decide("Ready", questions, method, None)

    async def _adapter(self, model: str | None) -> Any:
        if model == SDK_MODEL and model not in self.models.lora_requests:
            return None
        request = SimpleNamespace(model=model)
        if refused := await self._check_model(request):
            raise HTTPException(refused.error.code, refused.error.message)
        return self._maybe_get_adapters(request)

    async def _score(self, plan: Plan, lora: Any, salt: str | None, priority: int) -> Scores:
        slots = asyncio.Semaphore(_READS_IN_FLIGHT)

        async def run(read: Read) -> Reading:
            async with slots:
                prompt = tokens_input(read.token_ids, cache_salt=salt)
                name = f"decision-{uuid.uuid4().hex}"
                outputs = self._engine.generate(
                    prompt, read.params(), name, lora_request=lora, priority=priority
                )
                return read.reading([output async for output in outputs][-1])

        steps = self.scorer.score([plan], lora, salt)
        readings: Any = None
        while True:
            try:
                reads = steps.send(readings)
            except StopIteration as done:
                return done.value
            tasks = [asyncio.ensure_future(run(read)) for read in reads]
            try:
                readings = await asyncio.gather(*tasks)
            finally:
                for task in tasks:
                    task.cancel()
