"""Tell vllm-ascend's config step what it cannot know about a checkpoint that this plugin loads."""

from collections.abc import Callable

from vllm.config import ModelConfig, VllmConfig

from vllm_ext_ascend.constants import LOADER, METHOD
from vllm_ext_ascend.errors import InputError
from vllm_ext_ascend.logs import logger

_FUSION = "enable_fused_mc2"


def detect_quantization(original: Callable[[VllmConfig], None], vllm_config: VllmConfig) -> None:
    """Once a method is chosen, the original only logs: that the user chose it, or chose wrongly."""
    if not _is_ours(vllm_config.model_config):
        original(vllm_config)


def unfuse_experts(original: Callable[[VllmConfig], None], vllm_config: VllmConfig) -> None:
    """MC2 fuses the exchange of tokens with the experts' matmuls, which must then be its own."""
    original(vllm_config)
    extra = vllm_config.additional_config if isinstance(vllm_config.additional_config, dict) else {}
    backend = vllm_config.kernel_config.moe_backend
    forced = backend.startswith("deep_gemm_mega_moe")  # vllm-ascend 0.35 then sets the option.
    if not (forced or extra.get(_FUSION)) or not _has_quantized_experts(vllm_config):
        return
    cause = "its fused operator cannot read the quantized experts that this plugin loads"
    if forced:
        raise InputError(f"--moe-backend {backend} cannot work: {cause}; drop --moe-backend")
    logger.warning("%s is turned off: %s", _FUSION, cause)
    vllm_config.additional_config = extra | {_FUSION: 0}


def _is_ours(model: ModelConfig) -> bool:
    return model.quantization in (LOADER, METHOD)


def _has_quantized_experts(config: VllmConfig) -> bool:
    """The option holds for the whole worker, so a drafter's experts count too."""
    target = config.model_config
    drafter = config.speculative_config and config.speculative_config.draft_model_config
    loaded = [(target, config.quant_config)] if _is_ours(target) else []
    if drafter and _is_ours(drafter) and drafter.model != target.model:
        loaded.append((drafter, VllmConfig.get_quantization_config(drafter, config.load_config)))
    return any(
        (method.options.int8_weights and model.is_moe)
        or any(".experts." in name for name in method.inventory.modules)
        for model, method in loaded
    )
