"""What the tests expect of a compact head on the tiny tokenizer."""

import string

import torch
from safetensors.torch import save_file

from tests.support.tokenizer import tiny_tokenizer

LETTERS = [*string.ascii_uppercase, *string.ascii_lowercase, *string.digits]
DEFAULT_LABELS = [*LETTERS, *"αβγδεζηθικλμνξοπρστυφχ", "yes", "no"]


def ids_of(labels):
    return [token for (token,) in tiny_tokenizer()(list(labels)).input_ids]


def assert_restricted(compact, full, ids, tolerance=1e-4):
    """`compact` is `full` on `ids`, and minus infinity on the rest of the vocabulary."""
    expected = torch.full_like(full, -torch.inf)
    expected[:, ids] = full[:, ids]
    torch.testing.assert_close(compact, expected, atol=tolerance, rtol=0)


def save_published_head(path, weight, ids, **metadata):
    save_file({"weight": weight, "token_ids": torch.tensor(ids)}, path, metadata or None)
    return str(path)
