"""Check the settings of compact and fitted heads in the front end, before any worker starts."""

from pathlib import Path
from typing import Any

from vllm.config import ModelConfig, VllmConfig
from vllm.sampling_params import MAX_LOGPROB_TOKEN_IDS
from vllm.tokenizers import cached_tokenizer_from_config

from vllm_ext_ascend.decisions.labels import label_tokens
from vllm_ext_ascend.errors import InputError
from vllm_ext_ascend.files.token_ids import check_token_ids
from vllm_ext_ascend.head.file import HeadFile
from vllm_ext_ascend.head.spec import HeadSpec, lora_adapts_head, read_for
from vllm_ext_ascend.logs import logger
from vllm_ext_ascend.planning.refusals import check_compact_head
from vllm_ext_ascend.settings import KEY, Settings, keep


def resolve(config: VllmConfig, settings: Settings) -> None:
    if settings.compact_head and settings.allow_fitting:
        raise InputError(f"{KEY}.allow_fitting needs the output layer; drop it or the compact head")
    if settings.compact_head:
        _resolve_compact(config, settings)
    if settings.heads is not None or settings.allow_fitting:
        _resolve_beside(config)
    if isinstance(settings.heads, dict):
        for name, path in settings.heads.items():
            try:
                read_fitted(config.model_config, path)
            except InputError as error:
                raise InputError(f"{KEY}.heads.{name}: {error}") from error


def read_fitted(model: ModelConfig, path: Path) -> HeadFile:
    """Read a fitted head that goes beside the output layer."""
    file = read_for(model, path)
    if file.classes is None:
        raise InputError(
            f"{path} holds the model's own rows; "
            'give a file from `vllm-ext-ascend head --fit`, or set it as "head"'
        )
    check_unmasked(model, len(file.classes))
    return file


def check_unmasked(model: ModelConfig, count: int) -> None:
    if min(getattr(model, "masked_token_ids", None) or [count]) < count:  # From vLLM 0.35.
        raise InputError(f"fitted heads use the token ids below {count}; do not mask those")


def _resolve_beside(config: VllmConfig) -> None:
    model, parallel = config.model_config, config.parallel_config
    if model.runner_type != "generate":
        raise InputError(f"{KEY}.heads needs a generative model; drop it or pass --runner generate")
    if parallel.enable_batch_sharded_sampling:
        raise InputError("a fitted head is not sharded; drop --enable-batch-sharded-sampling")
    launched = parallel.distributed_executor_backend == "external_launcher"
    if launched and parallel.pipeline_parallel_size > 1:
        raise InputError("a fitted head needs another executor than external_launcher's pipeline")
    check_unmasked(model, MAX_LOGPROB_TOKEN_IDS)
    keep(model.hf_config, beside=True)


def _resolve_compact(config: VllmConfig, settings: Settings) -> None:
    model, drafts = config.model_config, config.speculative_config is not None
    check_compact_head(model.runner_type == "generate", drafts, lora_adapts_head(config))
    if config.parallel_config.enable_batch_sharded_sampling:
        raise InputError("a compact head is not sharded; drop --enable-batch-sharded-sampling")
    tokenizer = cached_tokenizer_from_config(model)
    if settings.head:
        file = read_for(model, settings.head)
        spec = _from_file(file, settings.head, model, tokenizer)
        if file.fingerprint:  # Which is checked against hidden states.
            _resolve_beside(config)
    elif tokenizer is None:
        raise InputError(f"{KEY}.labels needs a tokenizer; drop --skip-tokenizer-init")
    else:
        tokens = label_tokens(tokenizer, None if settings.labels is True else settings.labels or ())
        spec = HeadSpec(
            token_ids=list(tokens.values()),
            labels=list(tokens),
            file=None,
            classes=None,
        )
        fix = "use the model's own tokenizer"
        check_token_ids(f"{KEY}.labels", spec["token_ids"], model.get_vocab_size(), fix)
    keep(model.hf_config, head=spec)
    # A request can name only so many tokens, so more classes come as its top logprobs.
    if spec["classes"] and model.max_logprobs != -1:
        model.max_logprobs = max(model.max_logprobs, len(spec["classes"]))
    logger.warning(
        "This model has a compact head, which scores only %d %s: it makes decisions, but refuses "
        "to chat. To chat, serve it without --choice or a head setting.",
        len(spec["token_ids"]),
        "classes" if spec["classes"] else "labels",
    )


def _from_file(file: HeadFile, path: Path, model: ModelConfig, tokenizer: Any) -> HeadSpec:
    if not file.classes and not file.weight.to(model.dtype).isfinite().all():
        raise InputError(f"{path}: weight is not finite in {model.dtype}; pass a wider --dtype")
    if file.labels and tokenizer is not None:
        for label, token in zip(file.labels, file.token_ids, strict=True):
            if (text := tokenizer.decode([token])).strip() != label.strip():
                raise InputError(
                    f"{path} gives label {label!r} the id {token}, which is {text!r} in this "
                    "tokenizer; write it for this model with `vllm-ext-ascend head`"
                )
    return HeadSpec(
        token_ids=file.token_ids,
        labels=file.labels,
        file=str(path),
        classes=file.classes,
    )
