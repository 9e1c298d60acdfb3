"""A fitted head's prompt, which must give the same tokens in fitting and in serving."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from vllm_ext_ascend.errors import InputError
from vllm_ext_ascend.head.frame import Frame, control_tokens

TEXT, QUESTION = "{text}", "{question}"
TOPICS = 'Text: "{text}"\nKeywords:'
BEFORE_ANSWER = "Answer:"
_SLOTS = f"{re.escape(TEXT)}|{re.escape(QUESTION)}"


@dataclass(frozen=True)
class Wording:
    prompt: str
    question: str | None = None
    # The tokens before and after a user's message, if the prompt is one.
    chat: Sequence[list[int]] | None = None

    def __post_init__(self) -> None:
        if self.prompt.count(TEXT) != 1:
            raise InputError(f"the prompt {self.prompt!r} must hold {TEXT} once, for the text")
        if self.chat is not None and len(self.chat) != 2:
            raise InputError("the chat must be two lists of tokens")

    def __str__(self) -> str:
        return f"{self.prompt!r}{', in the chat template' if self.chat else ''}"

    def asks(self, question: str) -> bool:
        """Whether the head answers this question. An empty one means the head's own."""
        return self.question is None or _gist(question) in ("", _gist(self.question))


def candidates(
    tokenizer: Any, question: str, marks: Sequence[list[int]] | None = None
) -> list[Wording]:
    """Return the ways to ask a question. `marks` are the tokens around a user's message."""
    found = [
        Wording(f'Text: "{TEXT}"\n{QUESTION}\n{BEFORE_ANSWER}', question),
        Wording(f"{QUESTION}\n{TOPICS}", question),
    ]
    if marks:
        reply = tokenizer.encode(BEFORE_ANSWER, add_special_tokens=False)
        found.append(Wording(f"{TEXT}\n\n{QUESTION}", question, [marks[0], marks[1] + reply]))
    return found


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
            self._frame = Frame(tokenizer, *wording.chat)
        else:
            self._frame = Frame(tokenizer, prompt[:first], prompt[last:])
        start = [token for token in tokenizer.encode("a") if token == tokenizer.bos_token_id]
        self._start = [] if wording.chat else start

    def encode(self, text: str) -> list[int]:
        ids = self._frame.encode(text.strip().join(self._around))
        return ids if ids[:1] == self._start else self._start + ids


def _gist(question: str) -> str:
    return " ".join(question.casefold().split()).rstrip(" ?.:？。：")
