"""What a Transformers model hands to its output layer after each prompt."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from tqdm import tqdm

_BATCH_TOKENS = 1024


class _Tap(nn.Module):
    """Stands in for the output layer, so that no logit is computed."""

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.weight = getattr(layer, "weight", None)  # Some models ask for its dtype.
        self.hidden = torch.empty(0)

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        self.hidden = hidden
        return hidden[..., :1]


@torch.inference_mode()
def last_hidden_states(model: Any, prompts: Sequence[Sequence[int]]) -> torch.Tensor:
    """Return one float32 row a prompt. The model loses its output layer."""
    model.set_output_embeddings(tap := _Tap(model.get_output_embeddings()))
    rows: dict[int, torch.Tensor] = {}
    with tqdm(
        total=len(prompts), desc="Reading", unit="prompt", disable=None, leave=False
    ) as progress:
        for batch in _batches(prompts):
            # No token attends to padding on its right, so there is no mask.
            ids = pad_sequence([torch.tensor(prompts[i]) for i in batch], batch_first=True)
            model(input_ids=ids.to(model.device), use_cache=False)
            for i, hidden in zip(batch, tap.hidden, strict=True):
                rows[i] = hidden[len(prompts[i]) - 1].to("cpu", torch.float32, copy=True)
            progress.update(len(batch))
    return torch.stack([rows[i] for i in range(len(prompts))])


def _batches(prompts: Sequence[Sequence[int]]) -> Iterator[list[int]]:
    waiting = sorted(range(len(prompts)), key=lambda i: len(prompts[i]))
    while waiting:
        size = max(1, _BATCH_TOKENS // len(prompts[waiting[-1]]))
        yield waiting[-size:]
        del waiting[-size:]
