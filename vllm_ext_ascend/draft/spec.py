"""Turn the draft settings into token ids once, in the front end, for every process to read."""

from typing import TypedDict

from vllm.config import ModelConfig, VllmConfig
from vllm.tokenizers import cached_tokenizer_from_config

from vllm_ext_ascend.constants import GROUP_SIZE
from vllm_ext_ascend.draft.vocab import read_draft_vocab
from vllm_ext_ascend.errors import InputError
from vllm_ext_ascend.settings import KEY, Settings

_ATTRIBUTE = "ext_ascend_draft"
_TARGETS = ("Qwen3NextForCausalLM", "LongcatFlashForCausalLM")


class DraftSpec(TypedDict):
    token_ids: list[int] | None  # None keeps every row.
    int4: bool


def uses_mtp(config: VllmConfig) -> bool:
    return config.speculative_config is not None and config.speculative_config.method == "mtp"


def resolved(target: ModelConfig) -> DraftSpec | None:
    return getattr(target.hf_config, _ATTRIBUTE, None)


def resolve(config: VllmConfig, settings: Settings) -> None:
    if not (settings.draft_vocab or settings.draft_head):
        return
    model = config.model_config
    name = f"{KEY}.{'draft_vocab' if settings.draft_vocab else 'draft_head'}"
    if not uses_mtp(config):
        raise InputError(
            f"{name} needs MTP; drop it, or add "
            """--speculative-config '{"method": "mtp", "num_speculative_tokens": 1}'"""
        )
    if model.architecture not in _TARGETS:
        raise InputError(
            f"{name} works with {' and '.join(_TARGETS)}, not {model.architecture}; drop it"
        )
    if settings.draft_head and model.get_hidden_size() % GROUP_SIZE:
        raise InputError(
            f"{KEY}.draft_head needs a hidden size that is a multiple of {GROUP_SIZE}, "
            f"not {model.get_hidden_size()}; drop it"
        )
    token_ids = None
    if settings.draft_vocab:
        tokenizer = cached_tokenizer_from_config(model)
        token_ids = read_draft_vocab(settings.draft_vocab, model.get_vocab_size(), tokenizer)
    spec = DraftSpec(token_ids=token_ids, int4=settings.draft_head == "int4")
    setattr(model.hf_config, _ATTRIBUTE, spec)
