"""WeMM's input: a chat turn, then exactly one `<embedding>` token."""

import re
from collections.abc import Sequence
from typing import Any

from vllm_ext_ascend.errors import InputError
from vllm_ext_ascend.files.tokens import spell_out

TAGS = {kind: f"<|vision_start|><|{kind}_pad|><|vision_end|>" for kind in ("image", "video")}
_START, _END, _EMBEDDING = "<|im_start|>", "<|im_end|>", "<embedding>"
_MEDIA = re.compile(r"<\|vision_start\|><\|(image|video)_pad\|><\|vision_end\|>")
_TURN_MARKS = re.compile(r"<\|im_start\|>(system|user|assistant)?|<\|im_end\|>")


class WeMMPrompt:
    def __init__(self, tokenizer: Any, template: str) -> None:
        self._tokenizer, self._template = tokenizer, template
        added = tokenizer.get_added_vocab()
        if missing := [token for token in (_START, _END, _EMBEDDING) if token not in added]:
            raise InputError(f"the tokenizer has no {missing[0]} token; use WeMM's own tokenizer")
        self._end, self._embedding = added[_END], added[_EMBEDDING]
        self._media = {added.get(f"<|{kind}_pad|>") for kind in ("image", "video")}

    def text_of(self, ids: Sequence[int]) -> str:
        """Undo tokenization, which may have appended `<embedding>`."""
        if not all(0 <= token < len(self._tokenizer) for token in ids):
            raise InputError("the input holds ids that WeMM's tokenizer lacks; send text instead")
        text = self._tokenizer.decode(ids, clean_up_tokenization_spaces=False)
        return text.removesuffix(_EMBEDDING)

    def as_turn(self, text: str) -> str:
        """Put plain text, with any media placeholders in it, into the template."""
        if text.startswith(_START):
            return text
        parts = [
            {"type": piece} if index % 2 else {"type": "text", "text": piece}
            for index, piece in enumerate(_MEDIA.split(text))
            if piece
        ]
        return self._render(user=parts if _MEDIA.search(text) else text)

    def encode(
        self, turn: str, has_media: bool, limit: int | None, keep_end: bool, instruction: object
    ) -> list[int]:
        """Tokenize a turn. Past `limit`, cut its text, from the start if `keep_end`."""
        turn = turn.rstrip()
        while turn.endswith(_EMBEDDING):
            turn = turn.removesuffix(_EMBEDDING).rstrip()
        if not (turn.startswith(_START) and turn.endswith(_END)):
            raise InputError(
                f"WeMM embeds whole turns, from {_START} to {_END}; send plain text or messages, "
                "with its own template and no generation prompt"
            )
        if not _TURN_MARKS.sub("", turn).strip():
            raise InputError("the input is empty; send text, an image or a video")
        ids = spell_out(self._tokenizer, self._encode(turn.removesuffix(_END)), {self._embedding})
        if not has_media and not self._media.isdisjoint(ids):
            raise InputError("the text holds an image or video placeholder, but no image or video")
        lead = [] if instruction in (None, "") else self._system_turn(instruction)
        if limit is not None and (room := limit - len(lead) - 2) < len(ids):
            if has_media:
                raise InputError("an input with media cannot be truncated; shorten its text")
            role = len(self._encode(turn[: turn.find("\n") + 1]))
            if room <= role:
                least = len(lead) + role + 3
                raise InputError(f"truncation leaves no text; allow at least {least} tokens")
            ids = ids[:role] + ids[role - room :] if keep_end else ids[:room]
        return [*lead, *ids, self._end, self._embedding]

    def _system_turn(self, instruction: object) -> list[int]:
        if not isinstance(instruction, str):
            raise InputError(f"instruction must be a string, not a {type(instruction).__name__}")
        lead = self._render(system=instruction, user=".").removesuffix(self._render(user="."))
        if instruction.strip() not in lead or lead.rstrip().endswith(_EMBEDDING):
            raise InputError("this WeMM's template has no system turn; drop the instruction")
        return spell_out(self._tokenizer, self._encode(lead), {self._embedding, *self._media})

    def _render(self, **turns: object) -> str:
        messages = [{"role": role, "content": content} for role, content in turns.items()]
        return self._tokenizer.apply_chat_template(
            messages, chat_template=self._template, tokenize=False
        )

    def _encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False)
