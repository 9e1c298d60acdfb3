"""`POST /v1/choice`: one question, and a probability for each option."""

from typing import Annotated

from pydantic import BaseModel, Field, StrictBool, StrictInt

from vllm_ext_ascend.decisions.fields import FEW_OPTIONS, Strict, String, Text
from vllm_ext_ascend.decisions.questions import MethodName, Question, Refusal
from vllm_ext_ascend.decisions.serving import Decisions


class ChoiceRequest(Strict):
    question: Text
    options: Annotated[list[Text], Field(fail_fast=True, description="2 to 255."), FEW_OPTIONS]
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
    options: list[ChoiceOption]


async def answer(request: ChoiceRequest, decisions: Decisions) -> ChoiceResponse:
    options, rotations = request.options, request.rotations
    methods, method = decisions.scorer.methods, request.method
    if request.head is not None and request.head not in methods.heads:
        names = ", ".join(filter(None, methods.heads)) or 'none; load one with the setting "heads"'
        raise Refusal(f"there is no head {request.head[:80]!r}; the server has {names}", "head")
    if method is None and "rotations" in request.model_fields_set:  # Only labels have any.
        method = "labels"
    labels = methods.choose(request.head, method).labels
    if len(options) < 2:
        wanted = f"2 to {len(labels)}" if labels else "at least 2"
        raise Refusal(f"options must hold {wanted} entries, not {len(options)}", "options")
    if isinstance(rotations, bool):
        rotations = len(options) if rotations else 1
    if rotations < 1:
        raise Refusal("rotations must be at least 1", "rotations")
    question = Question("", options, options, rotations=rotations, name=request.head)
    decided = await decisions.decide(request.question, [question], method, request.model)
    ((used, probabilities),) = decided.answers
    return ChoiceResponse(
        input_tokens=decided.input_tokens,
        selected_index=probabilities.index(max(probabilities)) + 1,
        method=used,
        options=[
            ChoiceOption(index=i + 1, probability=p, label=labels[i] if labels else None, text=text)
            for i, (p, text) in enumerate(zip(probabilities, options, strict=True))
        ],
    )
