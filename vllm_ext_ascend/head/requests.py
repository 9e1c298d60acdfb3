"""Refuse requests that a compact or fitted head would answer with NaN or with nonsense."""

import copy
import secrets
from collections.abc import Callable, Set
from typing import Any

from vllm.config import ModelConfig
from vllm.exceptions import VLLMValidationError
from vllm.sampling_params import BeamSearchParams, SamplingParams

from vllm_ext_ascend.head import spec

# Under this, `SamplingParams.extra_args` has the key of a fitted head beside the output layer.
HEAD_ARGUMENT = "ext_ascend_head"
# Clients can set `extra_args` too, so a request for a head must show that this process made it.
PASS_ARGUMENT, PASS = "ext_ascend_pass", secrets.token_hex()
# No fitted head has this key. Its scores are a zero and then the hidden state itself.
HIDDEN_STATE = ""
_NAMING = ("allowed_token_ids", "logprob_token_ids", "logit_bias", "trace_decode_token_ids")


def named_head(params: SamplingParams | None) -> Any:
    return ((params and params.extra_args) or {}).get(HEAD_ARGUMENT)


def check_request(params: SamplingParams, model: ModelConfig) -> None:
    if spec.beside(model) and named_head(params) is not None:
        shown = str(params.extra_args.get(PASS_ARGUMENT)).encode(errors="replace")
        if not secrets.compare_digest(shown, PASS.encode()):
            raise VLLMValidationError(
                f"{HEAD_ARGUMENT} is for the decision routes; drop it", parameter=HEAD_ARGUMENT
            )
    elif head := spec.resolved(model):
        _check_tokens(params, set(head["token_ids"]))
        _refuse_text(params)


def verify(
    original: Callable[..., None],
    params: SamplingParams,
    model_config: ModelConfig,
    *args: Any,
    **kwargs: Any,
) -> None:
    limits = model_config
    if params.logprobs and spec.beside(model_config) and named_head(params) is not None:
        # A request can name only so many tokens, so more scores come as its top logprobs.
        limits = copy.copy(model_config)
        limits.max_logprobs = -1
    original(params, limits, *args, **kwargs)
    check_request(params, model_config)


def before_reply(original: Callable[..., None], serving: Any, *args: Any, **kwargs: Any) -> None:
    """The engine checks a streamed request only after the reply has begun with 200."""
    params = kwargs.get("params")
    if isinstance(params, SamplingParams):
        check_request(params, serving.model_config)
    elif isinstance(params, BeamSearchParams) and spec.resolved(serving.model_config):
        _refuse_text(params)
    original(serving, *args, **kwargs)


def _refuse_text(params: SamplingParams | BeamSearchParams) -> None:
    """One token is a decision among the labels, and so is a request that names its tokens."""
    if params.max_tokens != 1 and not any(getattr(params, name, None) for name in _NAMING):
        raise VLLMValidationError(
            "this model has a compact head, which scores only its labels and cannot write text; "
            'serve it with its whole output layer, with fitted heads under "heads", or ask for '
            "one label with max_tokens 1",
            parameter="max_tokens",
        )


def _check_tokens(params: SamplingParams, labels: Set[int]) -> None:
    for name in _NAMING:
        if outside := set(getattr(params, name, None) or ()) - labels:
            raise _refusal(name, f"names token {min(outside)}, which is not a label")
    for name in ("prompt_logprobs", "structured_outputs", "thinking_token_budget"):
        if getattr(params, name, None) is not None:
            raise _refusal(name, "needs the whole vocabulary")
    if params.bad_words:
        raise _refusal("bad_words", "could rule out every label")
    if params.min_tokens and set(params.allowed_token_ids or labels) <= params.all_stop_token_ids:
        raise _refusal("min_tokens", "with these stop_token_ids rules out every label")


def _refusal(parameter: str, problem: str) -> VLLMValidationError:
    return VLLMValidationError(
        f"{parameter} {problem}, but this model has a compact head that scores only its labels; "
        "change the request, or serve the model with its whole output layer",
        parameter=parameter,
    )
