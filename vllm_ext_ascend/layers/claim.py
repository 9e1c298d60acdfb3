"""Decide which checkpoints this plugin loads when no `--quantization` asks it to."""

from collections.abc import Callable
from typing import Any

from vllm.config import ModelConfig
from vllm.platforms import current_platform
from vllm.transformers_utils.repo_utils import file_or_path_exists

from vllm_ext_ascend import settings
from vllm_ext_ascend.constants import LOADER, METHOD, MODELSLIM_FILE
from vllm_ext_ascend.errors import InputError
from vllm_ext_ascend.layers.vendor import vendor_refuses
from vllm_ext_ascend.logs import logger
from vllm_ext_ascend.weights.compressed_tensors import needs_plugin
from vllm_ext_ascend.weights.layouts import LAYOUTS, method_of

# vLLM's own names for a layout, which a user may have passed.
_STOCK_NAMES = {"auto-round": ("inc",), "modelopt": ("modelopt_fp4", "modelopt_mixed")}
_CACHE_KEYS = ("kv_cache_scheme", "kv_cache_quant_algo")


def claim(original: Callable[[ModelConfig], None], model: ModelConfig) -> None:
    """It takes those that vllm-ascend cannot load, and any for which a setting needs it."""
    declared = model.model_arch_config.quantization_config or {}
    asked = getattr(model.hf_config, settings.KEY, None)
    asked = asked if isinstance(asked, dict) else {}
    rounds_weights = asked.get("weights") in ("int8", "int4")
    rounds_inputs = asked.get("activations") == "int8"
    if asked.get("weights") == "int4" and not model.is_moe:
        raise InputError(
            f'{settings.KEY}.weights is "int4", which is for routed experts, but the model has '
            'none; pass "int8", or make an int4 checkpoint with `vllm-ext-ascend quantize`'
        )
    if not declared and rounds_weights:
        modelslim = file_or_path_exists(model.model, MODELSLIM_FILE, model.revision)
        model.quantization = model.quantization or ("ascend" if modelslim else LOADER)
    elif not declared and model.quantization == LOADER and model.runner_type != "draft":
        raise InputError(
            f"--quantization {LOADER} needs a quantized checkpoint, but config.json has no "
            f"quantization_config; drop it, or {settings.ASK_FOR_INT8}"
        )
    elif (method := method_of(declared)) in LAYOUTS and method != METHOD:
        names = (None, method, f"auto_{method}", f"{method}_marlin", *_STOCK_NAMES.get(method, ()))
        if model.quantization in names and (
            rounds_weights
            or rounds_inputs
            or needs_plugin(declared)
            or vendor_refuses(model, declared)
        ):
            model.quantization = LOADER
    if rounds_weights and (model.quantization or method_of(declared)) not in (LOADER, METHOD):
        raise InputError(
            f"{settings.KEY}.weights needs a dense checkpoint or one of {', '.join(LAYOUTS)}, but "
            f"the quantization is {model.quantization or method_of(declared)}; drop the setting"
        )
    original(model)
    if model.quantization == LOADER:
        _keep_the_cache_in_16_bits(declared)
    if rounds_inputs and model.quantization not in (LOADER, METHOD):
        raise InputError(
            f"{settings.KEY}.activations needs a quantized checkpoint; drop it, or "
            f"{settings.ASK_FOR_INT8} instead"
        )
    if rounds_inputs and current_platform.is_cuda_alike():
        raise InputError(
            f"{settings.KEY}.activations is for Ascend and CPUs; on a GPU, "
            f"{settings.ASK_FOR_INT8} instead"
        )


def _keep_the_cache_in_16_bits(declared: dict[str, Any]) -> None:
    """vLLM would take the checkpoint's word for an FP8 cache, whose scales this loader skips."""
    levels = (declared, declared.get("quantization") or {})
    if any([level.pop(key, None) for level in levels for key in _CACHE_KEYS]):  # noqa: C419
        logger.info("The checkpoint's scales for an 8-bit KV cache are not used: it has 16 bits")
