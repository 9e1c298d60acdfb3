"""Put a user's text into a fixed prompt, and keep it text."""

import json
from collections.abc import Sequence
from typing import Any

from vllm_ext_ascend.errors import InputError
from vllm_ext_ascend.files.tokens import spell_out

SLOT = "{text}"


def as_text(content: Any) -> str:
    """Return a string as it is, and an object or an array as JSON."""
    if isinstance(content, str):
        return content
    return json.dumps(content, ensure_ascii=False, allow_nan=False)


def control_tokens(tokenizer: Any) -> set[int]:
    return {token for text, token in tokenizer.get_added_vocab().items() if len(text.strip()) > 1}


class Frame:
    """What stands before and after the text. Only these may hold control tokens."""

    def __init__(self, tokenizer: Any, before: str, after: str) -> None:
        self._tokenizer, self._before, self._after = tokenizer, before, after
        self._controls = control_tokens(tokenizer)
        self._own_before = len(self._control_places(self._encode(before)))
        self._own_after = len(self._control_places(self._encode(after)))

    def encode(self, text: str) -> list[int]:
        """Tokenize the prompt whole, then spell out each control token that came from `text`."""
        ids = self._encode(self._before + text + self._after)
        places = self._control_places(ids)
        theirs = places[self._own_before : len(places) - self._own_after]
        if theirs:
            span = slice(theirs[0], theirs[-1] + 1)
            ids[span] = spell_out(self._tokenizer, ids[span], self._controls)
        return ids

    def _encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False)

    def _control_places(self, ids: Sequence[int]) -> list[int]:
        return [place for place, token in enumerate(ids) if token in self._controls]


class FittedPrompt(Frame):
    """A fitted head's prompt, which must give the same tokens in fitting and in serving."""

    def __init__(self, tokenizer: Any, prompt: str) -> None:
        if prompt.count(SLOT) != 1:
            raise InputError(f"the prompt {prompt!r} must hold {SLOT} once, where the text goes")
        super().__init__(tokenizer, *prompt.split(SLOT))
        self._start = [token for token in tokenizer.encode("a") if token == tokenizer.bos_token_id]

    def encode(self, text: str) -> list[int]:
        ids = super().encode(text.strip())
        return ids if ids[:1] == self._start else self._start + ids
