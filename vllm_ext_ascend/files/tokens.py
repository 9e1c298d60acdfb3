"""Keep text that looks like a control token as text."""

from collections.abc import Sequence, Set
from typing import Any


def spell_out(tokenizer: Any, ids: Sequence[int], controls: Set[int]) -> list[int]:
    """Replace each of the `controls` with ordinary tokens of the same text."""

    def spell(text: str) -> list[int]:
        pieces = tokenizer.encode(text, add_special_tokens=False)
        if len(text) == 1 or controls.isdisjoint(pieces):
            return pieces
        return spell(text[: len(text) // 2]) + spell(text[len(text) // 2 :])

    spelled = {token: spell(tokenizer.convert_ids_to_tokens(token)) for token in controls & {*ids}}
    return [piece for token in ids for piece in spelled.get(token, (token,))]
