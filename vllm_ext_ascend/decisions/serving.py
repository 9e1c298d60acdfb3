"""Answer a choice request with the engine."""

import asyncio
import uuid
from collections.abc import Sequence
from typing import Any

import numpy as np
from vllm.engine.protocol import EngineClient
from vllm.exceptions import GenerationError, VLLMValidationError
from vllm.inputs import tokens_input
from vllm.sampling_params import MAX_LOGPROB_TOKEN_IDS, RequestOutputKind, SamplingParams

from vllm_ext_ascend.decisions.prompt import ChatPrompt, user_text
from vllm_ext_ascend.decisions.protocol import ChoiceOption, ChoiceRequest, ChoiceResponse

# Shorter text is tokenized faster than it could be handed to a thread.
_INLINE_CHARACTERS = 4096


class Chooser:
    def __init__(self, engine: EngineClient, prompt: ChatPrompt, labels: dict[str, int]) -> None:
        self._engine, self._prompt = engine, prompt
        self._labels = list(labels)[:MAX_LOGPROB_TOKEN_IDS]
        self._token_ids = list(labels.values())

    async def choose(self, request: ChoiceRequest) -> ChoiceResponse:
        count = len(request.options)
        shifts = self._shifts(count, request.rotations)
        if len(request.question) + sum(map(len, request.options)) > _INLINE_CHARACTERS:
            prompts = await asyncio.to_thread(self._prompts, request, shifts)
        else:
            prompts = self._prompts(request, shifts)
        tasks = [asyncio.ensure_future(self._score(prompt, count)) for prompt in prompts]
        try:
            scores = await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
        # A bias for a place adds to the log-probability, so it is there that a mean cancels it.
        mean = np.mean([np.roll(s, shift) for s, shift in zip(scores, shifts, strict=True)], axis=0)
        if not np.isfinite(mean.max()):
            raise GenerationError("the model's logits are not finite; try a wider --dtype")
        weights = np.exp(mean - mean.max())
        return ChoiceResponse(
            input_tokens=sum(map(len, prompts)),
            selected_index=int(weights.argmax()) + 1,
            options=[
                ChoiceOption(
                    index=i + 1, probability=p, label=self._labels[i], text=request.options[i]
                )
                for i, p in enumerate(weights / weights.sum())
            ],
        )

    def _shifts(self, count: int, rotations: bool | int) -> list[int]:
        """Return evenly spaced rotations of the options, starting with none."""
        if not 2 <= count <= len(self._labels):
            raise VLLMValidationError(
                f"options must hold 2 to {len(self._labels)} entries, one for each label that "
                f"this server has, not {count}",
                parameter="options",
            )
        if isinstance(rotations, bool):
            rotations = count if rotations else 1
        if rotations < 1:
            raise VLLMValidationError("rotations must be at least 1", parameter="rotations")
        rotations = min(rotations, count)
        return [turn * count // rotations for turn in range(rotations)]

    def _prompts(self, request: ChoiceRequest, shifts: Sequence[int]) -> list[list[int]]:
        options, prompts = request.options, []
        limit = self._engine.model_config.max_model_len - 1
        for shift in shifts:
            rotated = options[shift:] + options[:shift]
            text = user_text(request.question, rotated, self._labels[: len(options)])
            prompts.append(self._prompt.encode(text))
            if len(prompts[-1]) > limit:
                raise VLLMValidationError(
                    f"the prompt has {len(prompts[-1])} tokens, but the context leaves room for "
                    f"{limit}; shorten it or raise --max-model-len",
                    parameter="question",
                )
        return prompts

    async def _score(self, prompt: list[int], count: int) -> list[float]:
        token_ids = self._token_ids[:count]
        # At temperature 0 every --logprobs-mode gives the logits, up to a constant.
        params = SamplingParams(
            max_tokens=1,
            temperature=0,
            logprob_token_ids=token_ids,
            detokenize=False,
            output_kind=RequestOutputKind.FINAL_ONLY,
        )
        steps: Any = None
        name = f"choice-{uuid.uuid4().hex}"
        async for result in self._engine.generate(tokens_input(prompt), params, name):
            steps = result.outputs[0].logprobs
        if not steps:
            raise GenerationError("the engine ended the request without scoring it")
        return [steps[0][token].logprob for token in token_ids]
