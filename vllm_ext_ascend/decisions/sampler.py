"""Keep other requests' top logprobs right in a batch that also holds a decision.

Once one request of a batch sets `logprob_token_ids`, as /v1/choice does, the V1 sampler of vLLM
0.30 returns minus infinity for the top logprobs of all the others. This can go when vLLM merges
the two kinds of result.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from vllm import envs

from vllm_ext_ascend.compat import has_v1_sampler, wrap


@functools.cache
def install() -> None:
    """Act only where the route can load: when VLLM_PLUGINS names this plugin."""
    if envs.VLLM_PLUGINS is None or not has_v1_sampler():
        return
    from vllm.v1.sample.sampler import Sampler

    wrap(Sampler, "forward", _note_top_count)
    wrap(Sampler, "gather_specific_token_logprobs", _add_top_tokens)


def _note_top_count(
    original: Callable[..., Any],
    sampler: Any,
    logits: torch.Tensor,
    sampling_metadata: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    sampler.ext_ascend_top_count = sampling_metadata.max_num_logprobs
    return original(sampler, logits, sampling_metadata, *args, **kwargs)


def _add_top_tokens(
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
