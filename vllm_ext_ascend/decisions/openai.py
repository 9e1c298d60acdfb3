"""`POST /v1/decisions`: OpenAI's shape, as vLLM 0.35 defines it."""

from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, StrictBool, model_validator

from vllm_ext_ascend.decisions import questions
from vllm_ext_ascend.decisions.fields import FEW_OPTIONS, Salt, Strict, String, at_most
from vllm_ext_ascend.decisions.questions import (
    MAX_LEVELS,
    MAX_QUESTIONS,
    Answer,
    MethodName,
    Question,
    Refusal,
)
from vllm_ext_ascend.decisions.serving import Decisions
from vllm_ext_ascend.decisions.template import as_text

_SOME = Field(min_length=2, fail_fast=True)
_PARTS = (Field(fail_fast=True), at_most(4096, "parts"))


class InputText(Strict):
    type: Literal["input_text"]
    text: String


class InputMessage(Strict):
    role: Literal["user"]
    content: String | Annotated[list[InputText], _PARTS[0], _PARTS[1]]
    type: Literal["message"] = "message"

    def text(self) -> str:
        parts = self.content
        return parts if isinstance(parts, str) else "\n".join(part.text for part in parts)


class Named(Strict):
    instructions: String = ""  # Only a question that names a fitted head may leave them out.
    name: String | None = None


class PredicateQuestion(Named):
    type: Literal["predicate"]

    def question(self) -> Question:
        return questions.yes_or_no(self.instructions)

    def answer(self, found: Answer) -> dict[str, Any]:
        return {"probability": found.probabilities[0]}


class ChoiceValue(Strict):
    value: String | StrictBool
    description: String | None = None


class ChoiceQuestion(Named):
    type: Literal["choice"]
    # Without them, the classes of the fitted head that has the question's name.
    choices: Annotated[list[ChoiceValue], _SOME, FEW_OPTIONS] | None = None

    @model_validator(mode="after")
    def _distinct(self) -> "ChoiceQuestion":
        if self.choices and len({choice.value for choice in self.choices}) < len(self.choices):
            raise ValueError("the choices' values must be distinct")
        return self

    def question(self) -> Question:
        options = [
            (as_text(choice.value), choice.description or "") for choice in self.choices or ()
        ]
        return questions.choice(self.instructions, options, ordered=False)

    def answer(self, found: Answer) -> dict[str, Any]:
        values = [choice.value for choice in self.choices or ()] or found.names
        probabilities = found.probabilities
        pairs = zip(values, probabilities, strict=True)
        return {
            "choice": values[questions.likeliest(list(map(repr, values)), probabilities)],
            "probabilities": [{"value": value, "probability": p} for value, p in pairs],
            "confidence": max(probabilities),
        }


class ScoreLevel(Strict):
    label: String
    description: String | None = None


class ScoreQuestion(Named):
    type: Literal["score"]
    levels: Annotated[list[ScoreLevel], _SOME, at_most(MAX_LEVELS, "levels")]

    def question(self) -> Question:
        levels = [(level.label, level.description or "") for level in self.levels]
        return questions.choice(self.instructions, levels, ordered=True)

    def answer(self, found: Answer) -> dict[str, Any]:
        probabilities = found.probabilities
        return {
            "score": questions.mean_level(probabilities),
            "probabilities": [
                {"value": value, "label": level.label, "probability": probabilities[value]}
                for value, level in enumerate(self.levels)
            ],
            "confidence": max(probabilities),
        }


class DecisionsRequest(Strict):
    input: String | Annotated[list[InputMessage], _PARTS[0], _PARTS[1]]
    questions: Annotated[
        list[
            Annotated[
                PredicateQuestion | ChoiceQuestion | ScoreQuestion, Field(discriminator="type")
            ]
        ],
        Field(min_length=1, fail_fast=True),
        at_most(MAX_QUESTIONS, "questions"),
    ]
    model: String | None = None
    method: MethodName | None = Field(default=None, description="Text, unless the head is compact.")
    safety_identifier: String | None = None
    cache_salt: Salt | None = None
    joint: Literal[False] = False


class DecisionsResponse(BaseModel):
    model: str
    answers: list[dict[str, Any]]
    usage: dict[str, Any]


async def answer(request: DecisionsRequest, decisions: Decisions) -> DecisionsResponse:
    given, asked = request.input, request.questions
    for question in asked:
        given_none = "instructions" not in question.model_fields_set
        if given_none and not decisions.scorer.methods.heads.find(question.name or ""):
            raise Refusal("give each question instructions, or a fitted head's name", "questions")
    decided = await decisions.decide(
        given if isinstance(given, str) else "\n\n".join(message.text() for message in given),
        [replace(question.question(), name=question.name) for question in asked],
        request.method,
        request.model,
        request.cache_salt,
    )
    return DecisionsResponse(
        model=decided.model,
        answers=[
            {"type": each.type, "name": each.name, **each.answer(found), **found.source()}
            for each, found in zip(asked, decided.answers, strict=True)
        ],
        usage={
            "input_tokens": decided.input_tokens,
            "input_tokens_details": {
                "cached_tokens": decided.cached_tokens,
                "cache_write_tokens": 0,
            },
            "output_tokens": len(asked),
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": decided.input_tokens + len(asked),
        },
    )
