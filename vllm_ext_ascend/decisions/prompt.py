"""Turn a question and its options into token ids, in the model's chat format."""

import itertools
import string
from collections.abc import Sequence
from typing import Any

from vllm_ext_ascend.chat import Chat
from vllm_ext_ascend.decisions.labels import DEFAULT_LABELS, OPTION_LABELS, single_tokens
from vllm_ext_ascend.decisions.questions import MAX_OPTIONS
from vllm_ext_ascend.decisions.template import PromptTemplate

# The reply is begun for the model, so that what is scored comes naturally next.
BEFORE_LABEL = "The correct answer is ("
BEFORE_SPACED_LABEL = "The correct answer is option"


def option_labels(
    tokenizer: Any, token_ids: Sequence[int] | None, labels: Sequence[str] | None
) -> dict[str, int]:
    """Return the labels that options get, in order, for a head with these rows (None: all)."""
    if token_ids is None:
        pairs = map("".join, itertools.product(string.ascii_uppercase, repeat=2))
        found = single_tokens(tokenizer, [*OPTION_LABELS, *pairs])
        return dict(itertools.islice(found.items(), MAX_OPTIONS))
    if labels is not None:
        held = dict(zip(labels, token_ids, strict=True))
        if list(labels) == list(single_tokens(tokenizer, DEFAULT_LABELS)):
            return {label: token for label, token in held.items() if label in OPTION_LABELS}
        return held
    # A published head file: its row order means nothing, so the usual labels go first.
    texts = {token: tokenizer.decode([token]) for token in token_ids}
    rank = {label: place for place, label in enumerate(OPTION_LABELS)}
    order = sorted(token_ids, key=lambda token: rank.get(texts[token], len(rank)))
    return {texts[token]: token for token in order}


def paragraphs(*parts: str) -> str:
    return "\n\n".join(part for part in parts if part.strip())


def user_text(question: str, options: Sequence[str], labels: Sequence[str]) -> str:
    """Repeat each label after its option, where a small model can tie it to the text."""
    marks = [f"({label.strip()})" for label in labels]
    lines = [f"{mark} {option} {mark}" for mark, option in zip(marks, options, strict=True)]
    return "\n".join([question, "", *lines])


class ChatPrompt(PromptTemplate):
    """One user turn and a begun reply. The chat is written once, without the user's text."""

    def __init__(self, chat: Chat, reply: str = BEFORE_LABEL) -> None:
        before, after = chat.pieces()
        if isinstance(after, str):
            after += reply
        else:
            after = after + chat.tokenizer.encode(reply, add_special_tokens=False)
        super().__init__(chat.tokenizer, before, after)
        self._strips = chat.strips_messages()

    def encode(self, text: str) -> list[int]:
        return super().encode(text.strip() if self._strips else text)
