"""What fitting asks of an engine, whether that is in this process or behind a server."""

from typing import Annotated

from pydantic import BaseModel, Field

from vllm_ext_ascend.decisions.fields import Strict, String, Text, at_most
from vllm_ext_ascend.head.file import MAX_CLASSES, Wording

SETUP, STATE = "/v1/heads/setup", "/v1/heads/hidden_state"
_Tokens = Annotated[list[Annotated[int, Field(ge=0, lt=2**31)]], Field(fail_fast=True)]


class Prompt(Strict):
    prompt: String
    question: String | None
    chat: tuple[_Tokens, _Tokens] | None

    def wording(self) -> Wording:
        return Wording(self.prompt, self.question, self.chat)


class SetupRequest(Strict):
    classes: Annotated[list[Text], Field(min_length=2), at_most(MAX_CLASSES, "classes")]
    question: Text | None = None
    prompt: String | None = None


class Setup(BaseModel):
    prompts: list[Prompt] = Field(description="To be tried; the first is preferred.")
    rows: list[list[float]] | None = Field(description="The output layer's, for each class's name.")
    probes: list[list[int]]
    probe_states: list[list[float]]
    vocab_size: int


class StateRequest(Strict):
    prompt: Prompt
    text: String


class State(BaseModel):
    values: list[float]
