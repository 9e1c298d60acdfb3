"""Keep adapters away from requests that have none.

vLLM's LoRA operators in plain torch serve CPUs, the 310P and ranks from 128 on other NPUs. They
take the index -1, which means no adapter, for the last slot.
"""

from collections.abc import Callable
from typing import Any

import torch


def expand(
    original: Callable[..., None],
    inputs: torch.Tensor,
    lora_b_weights: torch.Tensor,
    output_tensor: torch.Tensor,
    lora_indices_tensor: torch.Tensor,
    *args: Any,
    **kwargs: Any,
) -> None:
    inputs = torch.where(lora_indices_tensor[:, None] < 0, 0, inputs)
    original(inputs, lora_b_weights, output_tensor, lora_indices_tensor, *args, **kwargs)
