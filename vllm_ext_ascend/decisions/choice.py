"""`POST /v1/choice`: one question, and a probability for each option."""

import re
from typing import Annotated

from pydantic import BaseModel, Field, StrictBool, StrictInt

from vllm_ext_ascend.decisions.fields import FEW_OPTIONS, Content, Strict, String, Text
from vllm_ext_ascend.decisions.methods import ByFittedHead, ByText
from vllm_ext_ascend.decisions.questions import MethodName, Question, Refusal
from vllm_ext_ascend.decisions.serving import Decisions
from vllm_ext_ascend.decisions.template import as_text

_BREAK = re.compile(r"(?:(?<=[.!?])|(?<=[.!?][\"”')]))[ \t]+|(?<=[。！？])|\n")
_FIRST_PERSON = re.compile(r"\b(I|[Mm]y|me)\b|我")


class ChoiceRequest(Strict):
    state: Content | None = Field(default=None, description="What the question is about.")
    question: Text | None = Field(default=None, description="Without a state, it holds that too.")
    options: Annotated[list[Text], Field(fail_fast=True), FEW_OPTIONS] | None = Field(
        default=None, description="2 to 255. Without them, a fitted head's classes."
    )
    rotations: StrictBool | StrictInt = Field(
        default=1,
        description="How many rotated option orders to average over; true means one per option.",
    )
    method: MethodName | None = Field(
        default=None, description="Text, unless rotations are given or the head is compact."
    )
    head: String | None = Field(default=None, description="The name of a fitted head.")
    model: String | None = Field(default=None, description="The model, or a LoRA adapter.")


class ChoiceOption(BaseModel):
    index: int = Field(description="The option's place in the request, from 1.")
    probability: float
    label: str | None = Field(description="Its label in the unrotated order, if it has one.")
    text: str


class ChoiceResponse(BaseModel):
    input_tokens: int = Field(description="Prompt tokens, summed over the rotations.")
    selected_index: int
    method: str
    head: str | None = None
    head_hash: str | None = None
    clears_threshold: bool | None = None
    options: list[ChoiceOption]


async def answer(request: ChoiceRequest, decisions: Decisions) -> ChoiceResponse:
    options, rotations = request.options or [], request.rotations
    methods, method = decisions.scorer.methods, request.method
    if request.head is not None and not methods.heads.find(request.head):
        names = ", ".join(sorted(methods.heads.served)) or 'none; load one with the setting "heads"'
        raise Refusal(f"there is no head {request.head[:80]!r}; the server has {names}", "head")
    if request.state is None and request.question is None:
        raise Refusal("give a question, a state, or both", "question")
    if method is None and "rotations" in request.model_fields_set:  # Only labels have any.
        method = "labels"
    chosen = methods.choose(request.head, method)
    labels = chosen.labels
    if len(options) < 2 and not (request.options is None and isinstance(chosen, ByFittedHead)):
        wanted = f"2 to {len(labels)}" if labels else "at least 2"
        raise Refusal(f"options must hold {wanted} entries, not {len(options)}", "options")
    if isinstance(rotations, bool):
        rotations = max(1, len(options)) if rotations else 1
    if rotations < 1:
        raise Refusal("rotations must be at least 1", "rotations")
    state, instructions = request.question or "", ""
    if request.state is not None:
        state, instructions = as_text(request.state), state
    elif isinstance(chosen, ByText):
        state, instructions = split_question(state)
    question = Question(instructions, options, options, rotations=rotations, name=request.head)
    decided = await decisions.decide(state, [question], method, request.model)
    (found,) = decided.answers
    if request.head is not None and found.head is None:
        raise Refusal(f"the head {request.head[:80]!r} has just been removed", "head")
    pairs = zip(found.probabilities, found.names, strict=True)
    return ChoiceResponse(
        input_tokens=decided.input_tokens,
        selected_index=found.probabilities.index(max(found.probabilities)) + 1,
        **found.source(),
        options=[
            ChoiceOption(index=i + 1, probability=p, label=labels[i] if labels else None, text=text)
            for i, (p, text) in enumerate(pairs)
        ],
    )


def split_question(text: str) -> tuple[str, str]:
    """Return the state and the question that starts or ends it, or else the text and nothing.

    A prior must hold the question, to cancel the model's leanings, and none of the state.
    """
    whole = text.strip()
    lines, sentences = whole.split("\n"), [s for s in _BREAK.split(whole) if s.strip()]
    for parts, marks in ((lines, "?？"), (sentences, "?？"), ([lines[0], ""], ":：")):
        first, last = parts[0].strip(), parts[-1].strip()
        ends = [(whole.removeprefix(first), first), (whole.removesuffix(last), last)]
        found = [(rest.strip(), end) for rest, end in ends if rest.strip() and _asks(end, marks)]
        if len(found) == 1:
            return found[0]
    return text, ""


def _asks(sentence: str, marks: str) -> bool:
    """In the first person it is a customer's own question, and so part of the state."""
    alone = not _BREAK.search(sentence[:-1])
    return alone and sentence.endswith(tuple(marks)) and not _FIRST_PERSON.search(sentence)
