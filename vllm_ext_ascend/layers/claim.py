"""Take the checkpoints that `planning.loader` gives to this plugin, as vLLM reads their config."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from vllm.config import ModelConfig
from vllm.platforms import current_platform
from vllm.transformers_utils.repo_utils import file_or_path_exists

from vllm_ext_ascend import settings
from vllm_ext_ascend.constants import LOADER, MODELSLIM_FILE
from vllm_ext_ascend.files.hub import locate
from vllm_ext_ascend.layers.device import this_device
from vllm_ext_ascend.logs import logger
from vllm_ext_ascend.planning.loader import choose_loader
from vllm_ext_ascend.planning.stored import Stored, declared_beside, headers_if_any
from vllm_ext_ascend.weights.awq import Awq
from vllm_ext_ascend.weights.gptq import Gptq

_CACHE_KEYS = ("kv_cache_scheme", "kv_cache_quant_algo")


def claim(original: Callable[[ModelConfig], None], model: ModelConfig) -> None:
    declared = model.model_arch_config.quantization_config or _adopt_a_file(model)
    asked = settings.checked(getattr(model.hf_config, settings.KEY, None))
    # A drafter has its target's flag, even if it is dense.
    flagged = model.quantization == LOADER and model.runner_type != "draft"
    if declared or flagged or asked.weights or asked.activations:
        device = this_device(current_platform.device_name)
        loader = choose_loader(stored_of(model, declared), device, asked, model.quantization)
        if loader.quantization and not loader.needs_flag:
            model.quantization = loader.quantization
            if loader.lacking:
                logger.info("%s gets this plugin's kernels, since %s", model.model, loader.reason)
    original(model)
    if model.quantization == LOADER:
        _keep_the_cache_in_16_bits(declared)


def _adopt_a_file(model: ModelConfig) -> dict[str, Any]:
    """vLLM reads such a file only under a flag, and after the loader has been chosen."""
    early = model.quantization in (*Awq.stock_names, *Gptq.stock_names)
    folder = locate(model.model, model.revision) if early else Path(model.model)
    if declared := declared_beside(folder, lambda: headers_if_any(model.model, model.revision)):
        model.hf_config.quantization_config = declared
        model.model_arch_config = model.get_model_arch_config()
    return declared


def stored_of(model: ModelConfig, declared: dict[str, Any]) -> Stored:
    text = model.hf_text_config.to_dict() | {"n_routed_experts": model.get_num_experts()}
    text["dtype"] = str(model.dtype).removeprefix("torch.")
    # Whoever asks for the Transformers config of a Mistral folder means those weights too.
    load_format = "hf" if model.config_format == "hf" else "auto"
    return Stored(
        text,
        declared,
        lambda: headers_if_any(model.model, model.revision, load_format),
        not declared and file_or_path_exists(model.model, MODELSLIM_FILE, model.revision),
    )


def _keep_the_cache_in_16_bits(declared: dict[str, Any]) -> None:
    """vLLM would take the checkpoint's word for an FP8 cache, whose scales this loader skips."""
    levels = (declared, declared.get("quantization") or {})
    if any([level.pop(key, None) for level in levels for key in _CACHE_KEYS]):  # noqa: C419
        logger.info("The checkpoint's scales for an 8-bit KV cache are not used: it has 16 bits")
