"""Decisions without a server."""

import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from pydantic import TypeAdapter, ValidationError
from tqdm import tqdm
from vllm.inputs import tokens_input

from vllm_ext_ascend.chat import Chat
from vllm_ext_ascend.decisions import systemone
from vllm_ext_ascend.decisions.engine_requests import Steps, T, WorkerCall, advance
from vllm_ext_ascend.decisions.fields import Content
from vllm_ext_ascend.decisions.questions import MethodName, Refusal
from vllm_ext_ascend.decisions.reloads import cache_salt
from vllm_ext_ascend.decisions.scorer import Plan, Scorer
from vllm_ext_ascend.decisions.template import as_text
from vllm_ext_ascend.errors import InputError
from vllm_ext_ascend.plugin.features import DECISIONS

# Enough to fill the engine's batches, and few enough for their states to stay in its cache.
_STATES_AT_ONCE = 64
_TERMS_AT_ONCE = 4096


class Decider:
    """Asks a `vllm.LLM` the questions of `/v1/systemone` about many states."""

    def __init__(self, llm: Any, chat_template: str | None = None) -> None:
        DECISIONS.require()
        self._llm = llm
        engine = llm.llm_engine
        self._scorer = Scorer(engine.vllm_config, Chat.of_renderer(engine.renderer, chat_template))
        run(llm, self._scorer.start())

    def decide(
        self,
        states: Iterable[Any],
        questions: Mapping[str, Mapping[str, Any]],
        *,
        method: MethodName | None = None,
        lora_request: Any = None,
        use_tqdm: bool = True,
    ) -> list[dict[str, dict[str, Any]]]:
        """Return, for each state, the answer to each question. All input is checked first."""
        if isinstance(states, str | Mapping):
            raise InputError("states must be a list; put a single state in brackets")
        asked = _checked("questions", systemone.Questions, questions)
        run(self._llm, self._scorer.methods.heads.refresh())
        ours, plans = systemone.named_questions(asked), []
        for index, state in enumerate(_checked("states", list[Content], list(states))):
            try:
                plans.append(self._scorer.plan(as_text(state), ours, method, lora_request))
            except Refusal as error:
                raise InputError(f"states[{index}]: {error}") from None
        answers = []
        # Nothing tells whether an adapter was replaced since the last call.
        adapter = uuid.uuid4().hex if lora_request else ""
        salt = cache_salt(self._llm.llm_engine.vllm_config, adapter=adapter)
        with tqdm(total=len(plans), desc="Deciding", unit="state", disable=not use_tqdm) as bar:
            for batch in _batches(plans):
                scores = run(self._llm, self._scorer.score(batch, salt), lora_request, salt)
                answers += [systemone.answers(asked, found) for found in scores.answers]
                bar.update(len(batch))
        return answers


def run(llm: Any, steps: Steps[T], lora: Any = None, salt: str | None = None) -> T:
    salt = salt or cache_salt(llm.llm_engine.vllm_config)
    results: Any = None
    while True:
        done, step = advance(steps, results)
        if done:
            return step
        if isinstance(step, WorkerCall):
            results = llm.collective_rpc(step.method, args=step.args)
            continue
        prompts = [tokens_input(request.token_ids, cache_salt=salt) for request in step]
        params = [request.params() for request in step]
        outputs = llm.generate(prompts, params, lora_request=lora, use_tqdm=False)
        results = [request.logprobs(output) for request, output in zip(step, outputs, strict=True)]


def _checked(name: str, kind: Any, value: Any) -> Any:
    try:
        return TypeAdapter(kind).validate_python(value)
    except ValidationError as error:
        first = error.errors()[0]
        place = "".join(f"[{part!r}]" for part in first["loc"])
        raise InputError(f"{name}{place}: {first['msg'].removeprefix('Value error, ')}") from None


def _batches(plans: Sequence[Plan]) -> Iterator[Sequence[Plan]]:
    terms = sum(len(question.terms) for question in plans[0]) if plans else 1
    size = max(1, min(_STATES_AT_ONCE, _TERMS_AT_ONCE // terms))
    return (plans[start : start + size] for start in range(0, len(plans), size))
