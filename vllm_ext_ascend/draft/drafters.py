"""Which drafters can take the draft settings. It needs no vLLM, so that `serve` can ask quickly."""

import json
from collections.abc import Mapping
from typing import Any

from vllm_ext_ascend.errors import InputError
from vllm_ext_ascend.settings import KEY, Settings
from vllm_ext_ascend.weights.scheme import GROUPS

Config = Mapping[str, Any]

_NO_HEAD = "copies its drafts from earlier text and has no head"
_REASONS = {
    "ngram": _NO_HEAD,
    "ngram_gpu": _NO_HEAD,
    "suffix": _NO_HEAD,
    "eagle3": "scores a draft vocabulary of its own",
    "medusa": "has heads of its own, one for each position",
    "mlp_speculator": "has heads of its own, one for each position",
    "extract_hidden_states": "drafts nothing",
    "custom_class": "scores its drafts in its own code",
}
IN_BLOCKS = ("dflash", "dspark")
WITH_LAYERS = ("mtp", "eagle", "eagle3", "draft_model", *IN_BLOCKS)
_WITH_FIXED_LENGTH = {
    "enable_adaptive_verification": "trims the drafts by a rule of its own",
    "num_speculative_tokens_per_batch_size": "sets the length too",
    "parallel_drafting": "makes all its drafts in one pass",
    "prefill_context_kv_only": "verifies no drafts",
    "prefill_skip_draft_verification": "verifies no drafts",
}
_ONE_SCHEDULER = {
    "data_parallel_size": "whose ranks would choose different lengths, and wait for each other",
    "pipeline_parallel_size": "whose steps overlap, and cannot be timed one by one",
    "decode_context_parallel_size": "which needs a fixed length",
    "prefill_context_parallel_size": "which needs a fixed length",
}
# These families have MTP layers whether or not their configs count them.
_ALWAYS_MTP = ("qwen3_next", "qwen3next", "qwen3_5", "qwen4", "longcat")


def check_drafter(settings: Settings, speculative: Config, target: Config, drafter: Config) -> None:
    """`speculative` names its method. `target` and `drafter` are as in their `config.json`."""
    name = f"{KEY}.{settings.drafting[0]}"
    method = speculative.get("method")
    if method is None:
        asked = {"method": "mtp"} if has_mtp(target) else {"model": "SMALLER_MODEL"}
        example = json.dumps(asked | {"num_speculative_tokens": 2})
        raise InputError(
            f"{name} needs a drafter; drop it, or add --speculative-config '{example}'"
        )
    if settings.draft_vocab or settings.draft_head:
        _check_head(settings, speculative, drafter)
    if method not in WITH_LAYERS:
        raise InputError(
            f"{name} works with {', '.join(WITH_LAYERS)}, but not with {method}; drop the setting"
        )
    if settings.draft_length and method in IN_BLOCKS:
        raise InputError(
            f"{KEY}.draft_length cannot work with {method}, which makes all its drafts in one "
            "pass; drop the setting"
        )
    for option, reason in _WITH_FIXED_LENGTH.items():
        if settings.draft_length and speculative.get(option):
            raise InputError(
                f"{KEY}.draft_length cannot work with {option}, which {reason}; drop one"
            )


def check_parallelism(parallel: Config) -> None:
    """For `draft_length`. `parallel` has vLLM's options under their Python names."""
    name = f"{KEY}.draft_length"
    for option, reason in _ONE_SCHEDULER.items():
        if (parallel.get(option) or 1) > 1:
            flag = f"--{option.replace('_', '-')}"
            raise InputError(f"{name} cannot work with {flag}, {reason}; drop one")
    if parallel.get("distributed_executor_backend") == "external_launcher":
        raise InputError(
            f"{name} cannot work with external_launcher, where each rank would choose a length by "
            "its own clock; drop one"
        )


def _check_head(settings: Settings, speculative: Config, drafter: Config) -> None:
    name = f"{KEY}.{'draft_vocab' if settings.draft_vocab else 'draft_head'}"
    if (method := speculative["method"]) not in ("mtp", "eagle", "draft_model", *IN_BLOCKS):
        reason = _REASONS.get(method, "scores its drafts in its own way")
        raise InputError(f"{name} cannot work with {method}, which {reason}; drop the setting")
    text = text_config(drafter)
    if picks_candidates(drafter):
        raise InputError(f"{name} cannot work with DFlash2, which reads the head itself; drop it")
    own = drafter.get("draft_vocab_size")
    if settings.draft_vocab and own not in (None, text.get("vocab_size")):
        raise InputError(
            f"{name} cannot work with a drafter that has a vocabulary of its own; drop it"
        )
    if drafter.get("use_ordered_embeddings"):
        raise InputError(f"{name} cannot work with a drafter that picks rows by centroids; drop it")
    if text.get("logits_mup_width_multiplier"):
        raise InputError(
            f"{name} cannot work with a drafter that multiplies by its head itself; drop it"
        )
    if speculative.get("draft_lm_head_quantization"):
        raise InputError(f"{name} and draft_lm_head_quantization both replace the head; drop one")
    if settings.draft_vocab and speculative.get("use_heterogeneous_vocab"):
        raise InputError(
            f"{name} lists the model's tokens, but with use_heterogeneous_vocab the drafter has "
            "others; drop draft_vocab"
        )
    if settings.draft_head and (width := text.get("hidden_size", 0)) % min(GROUPS):
        raise InputError(
            f"{KEY}.draft_head needs a drafter whose hidden size is a multiple of {min(GROUPS)}, "
            f"not {width}; drop it"
        )


def picks_candidates(drafter: Config) -> bool:
    return "dflash2" in str(drafter.get("architectures")).lower()


def text_config(config: Config) -> Config:
    return config.get("text_config") or config


def has_mtp(config: Config) -> bool:
    names = f"{config.get('model_type')} {config.get('architectures')}".lower()
    counted = (
        value
        for part in (config, text_config(config))
        for key, value in part.items()
        if "mtp" in key or "nextn" in key
    )
    return any(counted) or any(family in names for family in _ALWAYS_MTP)
