"""Give a request on the 310P the logprobs of the tokens that it names, as every decision does.

vllm-ascend 0.35's samplers for that chip ignore `logprob_token_ids`.
"""

import copy
from collections.abc import Callable
from typing import Any

import torch


def _named(sampler: Any) -> dict[int, list[int] | None]:
    """By a request's slot. The verifier of drafts holds the plain sampler."""
    return vars(getattr(sampler, "sampler", sampler)).setdefault("ext_ascend_named", {})


def add_request(
    original: Callable[..., None], sampler: Any, req_idx: int, sampling_params: Any
) -> None:
    """The request gets as many top logprobs, which `sample` then replaces."""
    _named(sampler)[req_idx] = tokens = sampling_params.logprob_token_ids
    if tokens:
        sampling_params = copy.copy(sampling_params)
        sampling_params.logprobs = len(tokens)
    original(sampler, req_idx, sampling_params)


def sample(
    original: Callable[..., Any],
    sampler: Any,
    logits: torch.Tensor,
    input_batch: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    output = original(sampler, logits, input_batch, *args, **kwargs)
    if (found := output.logprobs_tensors) is None:
        return output
    named, starts = _named(sampler), input_batch.cu_num_logits_np
    rows = found.cu_num_generated_tokens or starts  # A rejected draft has logits, but no row.
    for request, slot in enumerate(input_batch.idx_mapping_np[: input_batch.num_reqs].tolist()):
        if tokens := named.get(slot):
            first, count = rows[request], rows[request + 1] - rows[request]
            logprobs = logits[starts[request] :][:count].float().log_softmax(-1)
            ids = torch.tensor(tokens, dtype=torch.int32, device=logits.device)
            place = slice(first, first + count), slice(1, 1 + len(tokens))
            found.logprob_token_ids[place] = ids
            found.logprobs[place] = logprobs.index_select(1, ids)
    return output
