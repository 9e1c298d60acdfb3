"""What a `VllmConfig` asks for, read so that it needs none of the plugin's hooks to have run."""

import os
from typing import Any

from vllm_ext_ascend.constants import HEAD_VARIABLE, KEY


def setting(config: Any, *names: str) -> bool:
    asked = getattr(config.model_config.hf_config, KEY, None)
    return isinstance(asked, dict) and any(asked.get(name) not in (None, False) for name in names)


def compact_head(config: Any) -> bool:
    return setting(config, "labels", "head") or bool(os.environ.get(HEAD_VARIABLE))


def quantizations(config: Any) -> set[str | None]:
    drafter = getattr(config.speculative_config, "draft_model_config", None)
    return {model.quantization for model in (config.model_config, drafter) if model}


def architecture(config: Any, *names: str) -> bool:
    return config.model_config.architecture in names


def mtp(config: Any) -> bool:
    return config.speculative_config is not None and config.speculative_config.method == "mtp"


def delta_net(config: Any) -> bool:
    return hasattr(config.model_config.hf_text_config, "linear_num_value_heads")


def latent_attention(config: Any) -> bool:
    return hasattr(config.model_config.hf_text_config, "kv_lora_rank")


def ngram_table(config: Any) -> bool:
    return bool(getattr(config.model_config.hf_text_config, "ple_layer_ids", None))


def device(*types: str) -> bool:
    from vllm.platforms import current_platform

    return current_platform.device_name in types


def decision_routes() -> bool:
    return bool({KEY, "jev_linear"} & set(os.environ.get("VLLM_PLUGINS", "").split(",")))
