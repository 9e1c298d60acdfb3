"""What the front end made of the settings of compact and fitted heads, for every process."""

from pathlib import Path
from typing import TypedDict

from vllm.config import ModelConfig, VllmConfig

from vllm_ext_ascend.head.file import HeadFile, read_head
from vllm_ext_ascend.settings import kept


class HeadSpec(TypedDict):
    token_ids: list[int]
    labels: list[str] | None  # A published head file records none.
    file: str | None
    classes: list[str] | None  # Only a fitted head has classes.


def lora_adapts_head(config: VllmConfig) -> bool:
    lora = config.lora_config
    return lora is not None and "lm_head" in (lora.target_modules or ["lm_head"])


def resolved(model: ModelConfig) -> HeadSpec | None:
    return kept(model.hf_config, "head")


def beside(model: ModelConfig) -> bool:
    """Whether workers can read hidden states, and so hold fitted heads beside the output layer."""
    return bool(kept(model.hf_config, "beside"))


def read_for(model: ModelConfig, path: str | Path) -> HeadFile:
    return read_head(Path(path), model.get_vocab_size(), width_of(model))


def width_of(model: ModelConfig) -> int:
    # OPT projects its hidden state to another width before the head.
    return getattr(model.hf_text_config, "word_embed_proj_dim", None) or model.get_hidden_size()
