"""Turn the draft settings into token ids once, in the front end, for every process to read."""

from typing import TypedDict

from vllm.config import ModelConfig, VllmConfig

from vllm_ext_ascend.draft.drafters import check_drafter
from vllm_ext_ascend.settings import Settings, keep, kept


class DraftSpec(TypedDict):
    token_ids: list[int] | None  # None keeps every row.
    int4: bool


def uses_mtp(config: VllmConfig) -> bool:
    return config.speculative_config is not None and config.speculative_config.method == "mtp"


def has_own_dspark(config: VllmConfig) -> bool:
    """DeepSeek-V4 has its DSpark in its own checkpoint, where others have MTP layers."""
    speculative = config.speculative_config
    return bool(
        speculative
        and speculative.method == "dspark"
        and speculative.draft_model_config.model == speculative.target_model_config.model
    )


def resolved(target: ModelConfig) -> DraftSpec | None:
    return kept(target.hf_config, "draft")


def resolve(config: VllmConfig, settings: Settings) -> None:
    if not settings.drafting:
        return
    from vllm.tokenizers import cached_tokenizer_from_config

    from vllm_ext_ascend.draft.vocab import read_draft_vocab

    model, speculative = config.model_config, config.speculative_config
    drafter = (speculative and speculative.draft_model_config) or model
    asked = vars(speculative) if speculative else {}
    check_drafter(settings, asked, model.hf_config.to_dict(), drafter.hf_config.to_dict())
    if not (settings.draft_vocab or settings.draft_head):
        return
    token_ids = None
    if settings.draft_vocab:
        tokenizer = cached_tokenizer_from_config(model)
        token_ids = read_draft_vocab(settings.draft_vocab, model.get_vocab_size(), tokenizer)
    spec = DraftSpec(token_ids=token_ids, int4=settings.draft_head == "int4")
    keep(model.hf_config, draft=spec)
