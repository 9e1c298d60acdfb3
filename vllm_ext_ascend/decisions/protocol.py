"""The request and the reply."""

from typing import Annotated

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, StrictBool, StrictInt


def _require_text(text: str) -> str:
    if not text.strip():
        raise ValueError("text must not be empty")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise ValueError("text holds half of a surrogate pair") from None
    return text


Text = Annotated[str, AfterValidator(_require_text)]


class ChoiceRequest(BaseModel):
    # A misspelt field would silently change the answer.
    model_config = ConfigDict(extra="forbid")

    question: Text
    options: list[Text] = Field(description="At least 2, and at most one for each label.")
    rotations: StrictBool | StrictInt = Field(
        default=1,
        description="How many rotated option orders to average over; true means one per option.",
    )


class ChoiceOption(BaseModel):
    index: int = Field(description="The option's place in the request, from 1.")
    probability: float
    label: str = Field(description="Its label in the unrotated order.")
    text: str


class ChoiceResponse(BaseModel):
    input_tokens: int = Field(description="Prompt tokens, summed over the rotations.")
    selected_index: int
    options: list[ChoiceOption]
