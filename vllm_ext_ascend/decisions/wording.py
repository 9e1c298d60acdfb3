"""A fitted head's prompt, which must give the same tokens in fitting and in serving."""

import re
from collections.abc import Sequence
from typing import Any

from vllm_ext_ascend.decisions.template import PromptTemplate, control_tokens
from vllm_ext_ascend.errors import InputError
from vllm_ext_ascend.head.file import QUESTION, TEXT, Wording

TOPICS = 'Text: "{text}"\nKeywords:'
BEFORE_ANSWER = "Answer:"
_SLOTS = f"{re.escape(TEXT)}|{re.escape(QUESTION)}"


def candidates(
    tokenizer: Any, question: str | None, prompt: str | None, marks: Sequence[list[int]] | None
) -> list[Wording]:
    """Return the prompts to try, the preferred one first. `marks` are a chat's around a message."""
    if prompt is not None or question is None:
        return [Wording(TOPICS if prompt is None else prompt, question)]
    asking = Wording(f'Text: "{TEXT}"\n{QUESTION}\n{BEFORE_ANSWER}', question)
    if marks:
        reply = tokenizer.encode(BEFORE_ANSWER, add_special_tokens=False)
        asking = Wording(f"{TEXT}\n\n{QUESTION}", question, [marks[0], marks[1] + reply])
    return [asking, Wording(f"{QUESTION}\n{TOPICS}", question)]


class FittedPrompt:
    """All from the prompt's first slot to its last is encoded as a user's text."""

    def __init__(self, tokenizer: Any, wording: Wording) -> None:
        prompt, question = wording.prompt, wording.question
        slots = list(re.finditer(_SLOTS if question else re.escape(TEXT), prompt))
        first, last = slots[0].start(), slots[-1].end()
        inner = prompt if wording.chat else prompt[first:last]
        if control_tokens(tokenizer) & {*tokenizer.encode(inner, add_special_tokens=False)}:
            raise InputError(
                f"the prompt has a control token between {TEXT} and {QUESTION}; "
                "write the question itself in that place"
            )
        self._around = [part.replace(QUESTION, question or "") for part in inner.split(TEXT)]
        if wording.chat:
            self._template = PromptTemplate(tokenizer, *wording.chat)
        else:
            self._template = PromptTemplate(tokenizer, prompt[:first], prompt[last:])
        start = [token for token in tokenizer.encode("a") if token == tokenizer.bos_token_id]
        self._start = [] if wording.chat else start

    def encode(self, text: str) -> list[int]:
        ids = self._template.encode(text.strip().join(self._around))
        return ids if ids[:1] == self._start else self._start + ids


def asks(wording: Wording, question: str) -> bool:
    """Whether a fitted head answers this question. An empty one means its own."""
    return wording.question is None or _gist(question) in ("", _gist(wording.question))


def _gist(question: str) -> str:
    return " ".join(question.casefold().split()).rstrip(" ?.:？。：")
