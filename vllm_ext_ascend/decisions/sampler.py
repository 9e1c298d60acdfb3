"""Keep other requests' top logprobs right in a batch that also holds a decision.

Once one request of a batch sets `logprob_token_ids`, as /v1/choice does, the V1 sampler of vLLM
0.30 returns minus infinity for the top logprobs of all the others. This can go when vLLM merges
the two kinds of result.
"""

from collections.abc import Callable
from typing import Any

import torch


def install() -> None:
    """Nothing: the wraps are in `hooks.py`."""


def note_top_count(
    original: Callable[..., Any],
    sampler: Any,
    logits: torch.Tensor,
    sampling_metadata: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    sampler.ext_ascend_top_count = sampling_metadata.max_num_logprobs
    return original(sampler, logits, sampling_metadata, *args, **kwargs)


def add_top_tokens(
    original: Callable[..., Any],
    sampler: Any,
    logprobs: torch.Tensor,
    logprob_token_ids: dict[int, list[int]],
    sampled: torch.Tensor,
) -> Any:
    others = [row for row in range(len(logprobs)) if row not in logprob_token_ids]
    if others and (count := sampler.ext_ascend_top_count):
        top = logprobs[others].topk(count if count > 0 else logprobs.shape[1]).indices
        logprob_token_ids = logprob_token_ids | dict(zip(others, top.tolist(), strict=True))
    return original(sampler, logprobs, logprob_token_ids, sampled)
