"""Refuse requests that a compact head would answer with NaN or with nonsense."""

from vllm.exceptions import VLLMValidationError
from vllm.sampling_params import SamplingParams

from vllm_ext_ascend.head.spec import HeadSpec


def check_request(params: SamplingParams, head: HeadSpec) -> None:
    labels = set(head["token_ids"])
    for name in ("allowed_token_ids", "logprob_token_ids", "logit_bias", "trace_decode_token_ids"):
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
        "change the request, or serve the model with its full head",
        parameter=parameter,
    )
