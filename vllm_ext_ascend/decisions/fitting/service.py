"""The engine's side of fitting. A server offers it only if its operator allows that."""

import asyncio
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from fastapi import HTTPException

from vllm_ext_ascend import settings
from vllm_ext_ascend.decisions import fingerprint, wording
from vllm_ext_ascend.decisions.engine_requests import Steps, WorkerCall, hidden_states
from vllm_ext_ascend.decisions.fitting.wire import Prompt, Setup, SetupRequest, State, StateRequest
from vllm_ext_ascend.decisions.labels import tokens_after
from vllm_ext_ascend.decisions.questions import MAX_OPTIONS, Refusal, for_classes
from vllm_ext_ascend.decisions.scorer import Scorer
from vllm_ext_ascend.decisions.startup import check_unmasked
from vllm_ext_ascend.errors import InputError
from vllm_ext_ascend.head import beside, spec
from vllm_ext_ascend.head.file import Fingerprint

if TYPE_CHECKING:
    from vllm_ext_ascend.decisions.serving import Decisions


def setup(scorer: Scorer, request: SetupRequest) -> Steps[Setup]:
    model, tokenizer = scorer.config.model_config, scorer.chat.tokenizer
    check_unmasked(model, spec.width_of(model) + 1)
    try:
        marks = scorer.chat.marks()
    except InputError:  # A model that cannot chat reads plain prompts.
        marks = None
    wordings = wording.candidates(tokenizer, request.question, request.prompt, marks)
    for each in wordings:
        wording.FittedPrompt(tokenizer, each)  # Which refuses a bad one.
    probes = fingerprint.probes(tokenizer, marks)
    scorer.within_context(max(map(len, probes)))
    probed = yield from states(scorer, probes)
    rows = None
    if len(request.classes) <= MAX_OPTIONS:
        question, order = for_classes("", request.classes)
        texts = [question.texts[order.index(name)] for name in request.classes]
        firsts = [tokens_after(tokenizer, wording.BEFORE_ANSWER, f" {t}")[0] for t in texts]
        rows = next(filter(None, (yield WorkerCall(beside.ROWS, (firsts,)))), None)
    return Setup(
        prompts=[Prompt(**vars(each)) for each in wordings],
        rows=rows,
        probes=probes,
        probe_states=probed[:, : Fingerprint.WIDTH].tolist(),
        vocab_size=model.get_vocab_size(),
    )


def encode(scorer: Scorer, prompt: wording.FittedPrompt, text: str) -> list[int]:
    if not scorer.within_context(len(ids := prompt.encode(text))):
        raise Refusal("the text has no tokens; give it some words", "text")
    return ids


def states(scorer: Scorer, prompts: Sequence[Sequence[int]]) -> Steps[torch.Tensor]:
    found = yield from hidden_states(prompts, spec.width_of(scorer.config.model_config))
    if not found.isfinite().all():
        raise InputError("the model's hidden states are not finite; try a wider --dtype")
    return found


async def serve_setup(request: SetupRequest, decisions: "Decisions") -> Setup:
    """For `head --fit --url` and `evaluate --url`. It needs the setting `allow_fitting`."""
    return await decisions.run(setup(_if_allowed(decisions), request), blocking=True)


async def serve_state(request: StateRequest, decisions: "Decisions") -> State:
    """For `head --fit --url` and `evaluate --url`. It needs the setting `allow_fitting`."""
    scorer = _if_allowed(decisions)

    def tokens() -> list[int]:
        prompt = wording.FittedPrompt(scorer.chat.tokenizer, request.prompt.wording())
        return encode(scorer, prompt, request.text)

    (found,) = await decisions.run(states(scorer, [await asyncio.to_thread(tokens)]))
    return State(values=found.tolist())


def _if_allowed(decisions: "Decisions") -> Scorer:
    model = decisions.scorer.config.model_config
    if not settings.of(model.hf_config, model.model, model.revision).allow_fitting:
        raise HTTPException(
            403,
            "this server gives out no hidden states; start it with "
            f"""--hf-overrides '{{"{settings.KEY}": {{"allow_fitting": true}}}}'""",
        )
    return decisions.scorer
