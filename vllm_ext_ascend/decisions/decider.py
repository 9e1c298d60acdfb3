"""Decisions without a server."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from pydantic import TypeAdapter, ValidationError
from tqdm import tqdm

from vllm_ext_ascend.chat import Chat
from vllm_ext_ascend.decisions import systemone
from vllm_ext_ascend.decisions.fields import Content
from vllm_ext_ascend.decisions.questions import MethodName, Refusal
from vllm_ext_ascend.decisions.reads import Steps, T
from vllm_ext_ascend.decisions.scorer import Plan, Scorer
from vllm_ext_ascend.errors import InputError
from vllm_ext_ascend.head.frame import as_text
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
        ours, plans = systemone.named_questions(asked), []
        for index, state in enumerate(_checked("states", list[Content], list(states))):
            try:
                plans.append(self._scorer.plan(as_text(state), ours, method, lora_request))
            except Refusal as error:
                raise InputError(f"states[{index}]: {error}") from None
        answers = []
        with tqdm(total=len(plans), desc="Deciding", unit="state", disable=not use_tqdm) as bar:
            for batch in _batches(plans):
                scores = run(self._llm, self._scorer.score(batch, lora_request), lora_request)
                answers += [systemone.answers(asked, found) for found in scores.answers]
                bar.update(len(batch))
        return answers


def run(llm: Any, steps: Steps[T], lora: Any = None) -> T:
    readings: Any = None
    while True:
        try:
            reads = steps.send(readings)
        except StopIteration as done:
            return done.value
        prompts = [{"prompt_token_ids": read.token_ids} for read in reads]
        params = [read.params() for read in reads]
        outputs = llm.generate(prompts, params, lora_request=lora, use_tqdm=False)
        readings = [read.reading(output) for read, output in zip(reads, outputs, strict=True)]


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
