"""Run the scorer on a server's engine."""

import asyncio
import contextlib
import time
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

from vllm_ext_ascend.decisions import metrics
from vllm_ext_ascend.decisions.engine_requests import (
    EngineRequest,
    Logprobs,
    Steps,
    T,
    WorkerCall,
    advance,
    waves,
)
from vllm_ext_ascend.decisions.questions import Answer, Question
from vllm_ext_ascend.decisions.reloads import cache_salt
from vllm_ext_ascend.decisions.scorer import Scorer
from vllm_ext_ascend.logs import logger

# What typesafe-sdk asks for unless it is told otherwise.
SDK_MODEL = "jev-latest"
# Shorter text is tokenized faster than it could be handed to a thread.
_INLINE_CHARACTERS = 4096
_WATCH_SECONDS = 1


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
        self._config = engine.vllm_config
        self._metrics = metrics.DecisionMetrics(self._config.model_config.served_model_name)
        self._loads: dict[str, tuple[Any, str]] = {}  # Each adapter's last load, and its id.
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
        start = time.perf_counter()
        lora = await self._adapter(model)
        salt = cache_salt(self._config, salt, self._load_id(lora))
        size = sum(len(state) + len(q.wording) + sum(map(len, q.texts)) for q in questions)
        if size > _INLINE_CHARACTERS or sum(len(q.texts) for q in questions) > 16:
            plan = await asyncio.to_thread(self.scorer.plan, state, questions, method, lora)
        else:
            plan = self.scorer.plan(state, questions, method, lora)
        async with self._turn if self.scorer.crowds_the_cache(plan) else contextlib.nullcontext():
            scores = await self.run(self.scorer.score([plan], salt), lora, salt, priority)
        self._metrics.decided(scores.answers[0], time.perf_counter() - start)
        name = self.models.model_name(lora)
        return Decided(name, scores.answers[0], scores.input_tokens, scores.cached_tokens)

    async def start(self) -> None:
        logger.info("Checking and warming up decisions, in a few short passes")
        start, heads = time.perf_counter(), self.scorer.methods.heads
        heads.report = self._metrics.head_file
        await self.run(self.scorer.start())
        await self.run(self.scorer.warm_up())
        if heads.folder:
            self._watcher = asyncio.create_task(self._watch())
        logger.info(
            "Decisions are warmed up after %.1f s; the default method is %s",
            time.perf_counter() - start,
            self.scorer.methods.default,
        )

    async def _watch(self) -> None:
        while not self._engine.errored:
            try:
                await self.run(self.scorer.methods.heads.refresh(), blocking=True)
            except Exception:  # Whatever it was, the folder must still be watched.
                logger.exception("The folder of fitted heads could not be taken up")
            await asyncio.sleep(_WATCH_SECONDS)

    def _load_id(self, lora: Any) -> str:
        """vLLM makes a new object at each load. One loaded in place is read for each request."""
        if lora is None:
            return ""
        if lora.load_inplace or self._loads.get(lora.lora_name, [None])[0] is not lora:
            self._loads[lora.lora_name] = lora, uuid.uuid4().hex
        return self._loads[lora.lora_name][1]

    async def _adapter(self, model: str | None) -> Any:
        if model == SDK_MODEL and model not in self.models.lora_requests:
            return None
        request = SimpleNamespace(model=model)
        if refused := await self._check_model(request):
            raise HTTPException(refused.error.code, refused.error.message)
        return self._maybe_get_adapters(request)

    async def run(
        self,
        steps: Steps[T],
        lora: Any = None,
        salt: str | None = None,
        priority: int = 0,
        blocking: bool = False,
    ) -> T:
        """Steps that are `blocking`, as on a file, are taken in a thread."""
        salt = salt or cache_salt(self._config)

        async def run(request: EngineRequest) -> Logprobs:
            prompt = tokens_input(request.token_ids, cache_salt=salt)
            name = metrics.INNER_PREFIX + uuid.uuid4().hex
            outputs = self._engine.generate(
                prompt, request.params(), name, lora_request=lora, priority=priority
            )
            found = request.logprobs([output async for output in outputs][-1])
            self._metrics.ran(len(request.prompt) + len(request.path), found.computed_tokens)
            return found

        results: Any = None
        while True:
            if blocking:
                done, step = await asyncio.to_thread(advance, steps, results)
            else:
                done, step = advance(steps, results)
            if done:
                return step
            if isinstance(step, WorkerCall):
                results = await self._engine.collective_rpc(step.method, args=step.args)
                continue
            results = []
            for wave in waves(step, *self._wave):
                tasks = [asyncio.ensure_future(run(request)) for request in wave]
                try:
                    results += await asyncio.gather(*tasks)
                finally:
                    for task in tasks:
                        task.cancel()
