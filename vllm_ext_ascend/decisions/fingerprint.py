"""Tell the checkpoint that a head was fitted on from another of its shape, by hidden states."""

from collections.abc import Sequence
from typing import Any

import torch

from vllm_ext_ascend.decisions.template import PromptTemplate
from vllm_ext_ascend.errors import InputError
from vllm_ext_ascend.head.file import Fingerprint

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
# Rounding to 16 bits moves hidden states far less than this, and a fine-tune far more.
_LIMIT = 0.15


def check(file: str, expected: Fingerprint, states: torch.Tensor) -> None:
    """Compare the typical change of a value with its typical size."""
    distance = ((states - expected.states).abs().median() / expected.states.abs().median()).item()
    if not distance <= _LIMIT:
        raise InputError(
            f"{file} was fitted on another checkpoint, or with other quantization: this model's "
            f"hidden states differ from that one's by {distance:.0%}, and the limit is "
            f"{_LIMIT:.0%}; fit it again with `vllm-ext-ascend head --fit`, and give that this "
            "server's options or its --url"
        )


def probes(tokenizer: Any, marks: Sequence[list[int]] | None) -> list[list[int]]:
    """Fine-tunes differ most where a reply begins, so the probes are chats if they can be."""
    start = [token for token in tokenizer.encode("a") if token == tokenizer.bos_token_id]
    before, after = marks or ([], [])
    opening = [token for token in before[-_OPENING:] if token not in start]
    template = PromptTemplate(tokenizer, start + opening, after)
    return [template.encode(text) for text in _TEXTS]
