"""Mend vLLM 0.30's samplers for a batch in which some request names its logprobs' tokens.

A decision does, through `logprob_token_ids`. V1's sampler then gives the other requests minus
infinity for their top logprobs. The rejection samplers, which run whenever the batch holds a
draft, ignore the names; V1's also kills the engine if another request asks for logprobs.
"""

import functools
import inspect
import sys
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from vllm_ext_ascend.patching import rebound

# V2's sampler, between verifying some requests and gathering their logprobs.
_VERIFIED = "ext_ascend_verified"
_signature = functools.cache(inspect.signature)


def sample(
    original: Callable[..., Any],
    sampler: Any,
    logits: torch.Tensor,
    sampling_metadata: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    def run(metadata: Any) -> Any:
        return original(sampler, logits, metadata, *args, **kwargs)

    return _with_named_tokens(run, sampler, sampling_metadata, len(logits))


def verify(
    original: Callable[..., Any],
    verifier: Any,
    metadata: Any,
    draft_probs: torch.Tensor | None,
    logits: torch.Tensor,
    sampling_metadata: Any,
) -> Any:
    run = functools.partial(original, verifier, metadata, draft_probs, logits)
    requests = len(metadata.num_draft_tokens)
    return _with_named_tokens(run, verifier.sampler, sampling_metadata, requests)


def _with_named_tokens(run: Callable[[Any], Any], sampler: Any, metadata: Any, batch: int) -> Any:
    """Run as if every request asked for top logprobs, and change only what is gathered."""
    named, count = metadata.logprob_token_ids, metadata.max_num_logprobs or 0
    if not named:
        return run(metadata)

    def gather(logprobs: torch.Tensor, _: int, token_ids: torch.Tensor) -> Any:
        each = len(logprobs) // batch  # With drafts, a request has a row for each position.
        rows = {row: named[row // each] for row in range(len(logprobs)) if row // each in named}
        if count and (others := [row for row in range(len(logprobs)) if row not in rows]):
            top = logprobs[others].topk(count if count > 0 else logprobs.shape[1]).indices
            rows |= dict(zip(others, top.tolist(), strict=True))
        return sampler.gather_specific_token_logprobs(logprobs, rows, token_ids)

    sampler.gather_logprobs = gather
    try:
        return run(replace(metadata, logprob_token_ids=None, max_num_logprobs=0))
    finally:
        del sampler.gather_logprobs


def note_requests(original: Callable[..., Any], verifier: Any, *args: Any) -> Any:
    given = _signature(original).bind(verifier, *args).arguments
    setattr(verifier, _VERIFIED, (given["idx_mapping_np"], given["expanded_idx_mapping"]))
    return original(verifier, *args)


def gather_named(original: Callable[..., Any], verifier: Any, *args: Any) -> Any:
    """The verifier passes `compute_topk_scores` none of the tokens that a request names."""
    requests, rows = getattr(verifier, _VERIFIED)
    names = verifier.sampler.logprob_token_ids_state
    if not (widest := names.max_num_token_ids(requests)):
        return original(verifier, *args)
    home = sys.modules[original.__module__]
    scores = functools.partial(
        home.compute_topk_scores,
        logprob_token_ids_state=names,
        expanded_idx_mapping=rows,
        max_per_req_token_ids=widest,
    )
    with rebound(home, compute_topk_scores=scores):
        call = _signature(original).bind(verifier, *args)
        call.arguments["max_num_logprobs"] = max(call.arguments["max_num_logprobs"], 0)
        return original(*call.args)
