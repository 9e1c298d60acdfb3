"""Put a user's text into a fixed prompt, and keep it text."""

import json
from collections.abc import Sequence
from typing import Any

from vllm_ext_ascend.chat import Piece
from vllm_ext_ascend.files.tokens import spell_out


def as_text(content: Any) -> str:
    """Return a string as it is, and an object or an array as JSON."""
    if isinstance(content, str):
        return content
    return json.dumps(content, ensure_ascii=False, allow_nan=False)


def control_tokens(tokenizer: Any) -> set[int]:
    return {token for text, token in tokenizer.get_added_vocab().items() if len(text.strip()) > 1}


class PromptTemplate:
    """What stands before and after the text. Only these may hold control tokens."""

    def __init__(self, tokenizer: Any, before: Piece, after: Piece) -> None:
        self._tokenizer = tokenizer
        self._before, self._lead = (before, []) if isinstance(before, str) else ("", before)
        self._after, self._trail = (after, []) if isinstance(after, str) else ("", after)
        self._controls = control_tokens(tokenizer)
        self._own_before = len(self._control_places(self._encode(self._before)))
        self._own_after = len(self._control_places(self._encode(self._after)))

    def encode(self, text: str) -> list[int]:
        """Tokenize the prompt whole, then spell out each control token that came from `text`."""
        ids = self._encode(self._before + text + self._after)
        places = self._control_places(ids)
        theirs = places[self._own_before : len(places) - self._own_after]
        if theirs:
            span = slice(theirs[0], theirs[-1] + 1)
            ids[span] = spell_out(self._tokenizer, ids[span], self._controls)
        return self._lead + ids + self._trail

    def _encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False)

    def _control_places(self, ids: Sequence[int]) -> list[int]:
        return [place for place, token in enumerate(ids) if token in self._controls]
