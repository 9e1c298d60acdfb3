"""`POST /v1/systemone`: TypeSafe's contract, whose questions `Decider` takes too."""

from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import BaseModel, Field, model_validator

from vllm_ext_ascend.decisions import questions
from vllm_ext_ascend.decisions.fields import FEW_OPTIONS, Content, Salt, Strict, String, at_most
from vllm_ext_ascend.decisions.prompt import paragraphs
from vllm_ext_ascend.decisions.questions import (
    MAX_LEVELS,
    MAX_QUESTIONS,
    Answer,
    MethodName,
    Question,
)
from vllm_ext_ascend.decisions.template import as_text

if TYPE_CHECKING:
    from vllm_ext_ascend.decisions.serving import Decisions

MEDIA = ("assets", "images", "audio", "videos")


def _text(content: Any) -> str:
    return "" if content is None else as_text(content)


class NoulCriteria(Strict):
    true: Content | None = None
    false: Content | None = None


class Noul(Strict):
    type: Literal["noul"]
    instructions: Content | None = None
    criteria: NoulCriteria | None = None

    def question(self) -> Question:
        means = self.criteria or NoulCriteria()
        return questions.yes_or_no(*map(_text, (self.instructions, means.true, means.false)))

    def answer(self, found: Answer) -> dict[str, Any]:
        return {"type": "noul", "noul": found.probabilities[0]}


class Choice(Strict):
    type: Literal["choice"]
    instructions: Content | None = None
    # Without them, the classes of the fitted head that has the question's ID.
    criteria: Annotated[dict[String, Content | None], Field(min_length=1), FEW_OPTIONS] | None = (
        None
    )

    def question(self) -> Question:
        options = [(name, _text(means)) for name, means in (self.criteria or {}).items()]
        return questions.choice(_text(self.instructions), options, ordered=False)

    def answer(self, found: Answer) -> dict[str, Any]:
        names, probabilities = found.names, found.probabilities
        chance = 1 / len(probabilities)
        above = (max(probabilities) - chance) / (1 - chance) if chance < 1 else 1.0
        return {
            "type": "choice",
            "choice": names[questions.likeliest(names, probabilities)],
            "probabilities": dict(zip(names, probabilities, strict=True)),
            "confidence": max(0.0, above),
        }


class Score(Strict):
    type: Literal["score"]
    instructions: Content | None = None
    criteria: Annotated[list[Content], Field(min_length=2), at_most(MAX_LEVELS, "levels")]

    def question(self) -> Question:
        levels = [(as_text(level), "") for level in self.criteria]
        return questions.choice(_text(self.instructions), levels, ordered=True)

    def answer(self, found: Answer) -> dict[str, Any]:
        probabilities = found.probabilities
        count, mode = len(probabilities), probabilities.index(max(probabilities))
        spread = sum(p * abs(level - mode) for level, p in enumerate(probabilities))
        uniform = sum(abs(level - (count - 1) / 2) for level in range(count)) / count
        return {
            "type": "score",
            "score": questions.mean_level(probabilities),
            "legend": {str(level): text for level, text in enumerate(self.criteria)},
            "probabilities": {str(level): p for level, p in enumerate(probabilities)},
            "confidence": max(0.0, 1 - spread / uniform),
        }


Asked = dict[String, Annotated[Noul | Choice | Score, Field(discriminator="type")]]
Questions = Annotated[Asked, Field(min_length=1), at_most(MAX_QUESTIONS, "questions")]


def named_questions(asked: Asked) -> list[Question]:
    return [replace(question.question(), name=name) for name, question in asked.items()]


def answers(asked: Asked, found: list[Answer]) -> dict[str, dict[str, Any]]:
    return {
        name: question.answer(each) | each.source()
        for (name, question), each in zip(asked.items(), found, strict=True)
    }


class SystemOneRequest(Strict):
    state: Content
    questions: Questions
    model: String | None = None
    method: MethodName | None = Field(default=None, description="Text, unless the head is compact.")
    # vLLM's additions to the contract.
    instructions: String | None = Field(default=None, description="Goes before the state.")
    cache_salt: Salt | None = None
    priority: int = Field(default=0, ge=-(2**63), lt=2**63)
    request_id: String | None = None
    joint: Literal[False] = False

    @model_validator(mode="before")
    @classmethod
    def _text_only(cls, body: Any) -> Any:
        if not isinstance(body, dict):
            return body
        if media := [name for name in MEDIA if body.get(name)]:
            raise ValueError(f"this server decides on text only; drop {media[0]}")
        return {name: value for name, value in body.items() if name not in MEDIA}


class SystemOneResponse(BaseModel):
    model: str
    answers: dict[str, dict[str, Any]]
    usage: dict[str, int]


async def answer(request: SystemOneRequest, decisions: "Decisions") -> SystemOneResponse:
    decided = await decisions.decide(
        paragraphs(request.instructions or "", as_text(request.state)),
        named_questions(request.questions),
        request.method,
        request.model,
        request.cache_salt,
        request.priority,
    )
    return SystemOneResponse(
        model=decided.model,
        answers=answers(request.questions, decided.answers),
        usage={"input_tokens": decided.input_tokens, "output_tokens": len(request.questions)},
    )
