"""Tell the checkpoint that a head was fitted on from another of its shape, by hidden states."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch

from vllm_ext_ascend.errors import InputError
from vllm_ext_ascend.head.frame import Frame

_TEXTS = (
    "The capital of France is",
    "Thank you! That was really",
    "def add(a, b):\n    return",
    "12 times 7 makes",
    "I am sorry, but I cannot",
    "The patient was given a dose of",
    "Who are you? I am",
    "Dear Sir,\nMy parcel has not",
)
# Of a chat's opening, which may hold a long system message, only its end is kept.
_OPENING = 8
# Rounding to 16 bits moves hidden states far less than a fine-tune does. Rounding weights to four
# can move them nearly as far, so only a quantized model is allowed that much.
_DENSE_LIMIT, _QUANTIZED_LIMIT = 0.15, 0.7


@dataclass(frozen=True)
class Fingerprint:
    WIDTH: ClassVar[int] = 127  # As many values as one engine request can name.

    probes: list[list[int]]
    states: torch.Tensor  # The start of the last hidden state of each probe.
    quantized: bool

    def distance(self, states: torch.Tensor) -> float:
        """Return the typical change of a value, over its typical size."""
        return ((states - self.states).abs().median() / self.states.abs().median()).item()

    def check(self, file: str, states: torch.Tensor, quantized: bool) -> None:
        limit = _QUANTIZED_LIMIT if quantized or self.quantized else _DENSE_LIMIT
        if not (distance := self.distance(states)) <= limit:
            raise InputError(
                f"{file} was fitted on another checkpoint: this model's hidden states differ from "
                f"that one's by {distance:.0%}, and the limit is {limit:.0%}; fit it on this model "
                "with `vllm-ext-ascend head --fit`"
            )


def probes(tokenizer: Any, marks: Sequence[list[int]] | None) -> list[list[int]]:
    """Fine-tunes differ most where a reply begins, so the probes are chats if they can be."""
    start = [token for token in tokenizer.encode("a") if token == tokenizer.bos_token_id]
    before, after = marks or ([], [])
    opening = [token for token in before[-_OPENING:] if token not in start]
    frame = Frame(tokenizer, start + opening, after)
    return [frame.encode(text) for text in _TEXTS]
