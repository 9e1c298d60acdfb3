"""Run the scorer on a server's engine."""

import asyncio
import contextlib
import uuid
from collections.abc import Sequence
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any

from fastapi import HTTPException, Request
from vllm.engine.protocol import EngineClient
from vllm.entrypoints.serve.engine.serving import BaseServing
from vllm.exceptions import VLLMValidationError
from vllm.inputs import tokens_input

from vllm_ext_ascend.decisions.questions import Answer, Question, Refusal
from vllm_ext_ascend.decisions.reads import Read, Reading, Steps, T, waves
from vllm_ext_ascend.decisions.scorer import Scorer

# What typesafe-sdk asks for unless it is told otherwise.
SDK_MODEL = "jev-latest"
# Shorter text is tokenized faster than it could be handed to a thread.
_INLINE_CHARACTERS = 4096


@dataclass(frozen=True)
class Decided:
    model: str
    answers: list[Answer]
    input_tokens: int
    cached_tokens: int


class Decisions(BaseServing):
    def __init__(self, engine: EngineClient, models: Any, scorer: Scorer) -> None:
        super().__init__(models, engine.model_config)
        self._engine, self.scorer, self._turn = engine, scorer, asyncio.Lock()
        step = engine.vllm_config.scheduler_config
        # A request queues only part of one engine step at a time, and chat can have the rest.
        self._wave = max(1, step.max_num_seqs // 2), step.max_num_batched_tokens // 4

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
        size = sum(len(state) + len(q.wording) + sum(map(len, q.texts)) for q in questions)
        if size > _INLINE_CHARACTERS or sum(len(q.texts) for q in questions) > 16:
            plan = await asyncio.to_thread(self.scorer.plan, state, questions, method, lora)
        else:
            plan = self.scorer.plan(state, questions, method, lora)
        async with self._turn if self.scorer.crowds_the_cache(plan) else contextlib.nullcontext():
            scores = await self._run(self.scorer.score([plan], lora, salt), lora, salt, priority)
        name = self.models.model_name(lora)
        return Decided(name, scores.answers[0], scores.input_tokens, scores.cached_tokens)

    async def start(self) -> None:
        """Run the checks, and have vLLM compile what logprobs need, for one request and more."""
        methods = self.scorer.methods
        await self._run(self.scorer.start())
        asked: list[tuple[str | None, str | None, list[str]]]
        asked = [(None, method, ["yes", "not at all"]) for method in methods.general]
        asked += [(name, None, list(head.classes)[:2]) for name, head in methods.heads.items()]
        for name, method, options in asked:
            question = Question("", options, options, rotations=1, name=name)
            for questions in ([question], [question, replace(question, notes=["?"])]):
                with contextlib.suppress(Refusal):  # A tiny context, or a head of one row.
                    await self.decide("Ready", questions, method, None)

    async def _adapter(self, model: str | None) -> Any:
        if model == SDK_MODEL and model not in self.models.lora_requests:
            return None
        request = SimpleNamespace(model=model)
        if refused := await self._check_model(request):
            raise HTTPException(refused.error.code, refused.error.message)
        return self._maybe_get_adapters(request)

    async def _run(
        self, steps: Steps[T], lora: Any = None, salt: str | None = None, priority: int = 0
    ) -> T:
        async def run(read: Read) -> Reading:
            prompt = tokens_input(read.token_ids, cache_salt=salt)
            name = f"decision-{uuid.uuid4().hex}"
            outputs = self._engine.generate(
                prompt, read.params(), name, lora_request=lora, priority=priority
            )
            return read.reading([output async for output in outputs][-1])

        readings: Any = None
        while True:
            try:
                reads = steps.send(readings)
            except StopIteration as done:
                return done.value
            readings = []
            for wave in waves(reads, *self._wave):
                tasks = [asyncio.ensure_future(run(read)) for read in wave]
                try:
                    readings += await asyncio.gather(*tasks)
                finally:
                    for task in tasks:
                        task.cancel()
