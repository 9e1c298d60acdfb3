"""Turn a question and its options into token ids, in the model's chat format."""

from collections.abc import Sequence
from typing import Any

from vllm_ext_ascend.errors import InputError
from vllm_ext_ascend.files.tokens import spell_out
from vllm_ext_ascend.head.labels import DEFAULT_LABELS, OPTION_LABELS, single_tokens

_PLACEHOLDER = "EXT-ASCEND-USER-TEXT"
# The reply is begun for the model, so that a label is its natural next token.
_REPLY_START = "The correct answer is ("


def option_labels(
    tokenizer: Any, token_ids: Sequence[int] | None, labels: Sequence[str] | None
) -> dict[str, int]:
    """Return the labels that options get, in order, for a head with these rows (None: all)."""
    defaults = single_tokens(tokenizer, DEFAULT_LABELS)
    usual = {label: token for label, token in defaults.items() if label in OPTION_LABELS}
    if token_ids is None or labels == list(defaults):
        return usual
    if labels is not None:
        return dict(zip(labels, token_ids, strict=True))
    # A published head file: its row order means nothing, so the usual labels go first.
    held = {label: token for label, token in usual.items() if token in token_ids}
    others = [token for token in token_ids if token not in held.values()]
    return held | {tokenizer.decode([token]): token for token in others}


def user_text(question: str, options: Sequence[str], labels: Sequence[str]) -> str:
    """Repeat each label after its option, where a small model can tie it to the text."""
    marks = [f"({label.strip()})" for label in labels]
    lines = [f"{mark} {option} {mark}" for mark, option in zip(marks, options, strict=True)]
    return "\n".join([question, "", *lines])


class ChatPrompt:
    """One user turn. The template is rendered once, so it never sees the user's text."""

    def __init__(self, tokenizer: Any, template: str | None, variables: dict[str, Any]) -> None:
        if template is None:
            raise InputError(
                "the model has no chat template; start the server with --chat-template"
            )
        rendered = tokenizer.apply_chat_template(
            [{"role": "user", "content": _PLACEHOLDER}],
            chat_template=template,
            **{**variables, "enable_thinking": False, "thinking": False},
            tokenize=False,
            add_generation_prompt=True,
        )
        if rendered.count(_PLACEHOLDER) != 1:
            raise InputError("the chat template does not show the user's text once; pass another")
        self._before, self._after = rendered.split(_PLACEHOLDER)
        if self._after.rstrip().endswith("<think>"):  # A template with no switch for thinking.
            self._after += "</think>\n\n"
        self._after += _REPLY_START
        self._tokenizer = tokenizer
        added = tokenizer.get_added_vocab()
        self._controls = {token for text, token in added.items() if len(text.strip()) > 1}
        self._own_before = len(self._control_places(self._encode(self._before)))
        self._own_after = len(self._control_places(self._encode(self._after)))

    def encode(self, text: str) -> list[int]:
        """Tokenize the turn whole, then spell out each control token that came from `text`."""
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
