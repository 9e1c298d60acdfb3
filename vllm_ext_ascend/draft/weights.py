"""Hold a drafter's own layers and experts in int8, whatever the model's are held in."""

import copy
from dataclasses import replace

from vllm.config import ModelConfig, VllmConfig

from vllm_ext_ascend import settings
from vllm_ext_ascend.constants import KEY, LOADER, METHOD
from vllm_ext_ascend.draft.drafters import IN_BLOCKS, WITH_LAYERS, picks_candidates
from vllm_ext_ascend.draft.spec import has_own_dspark, uses_mtp
from vllm_ext_ascend.errors import InputError
from vllm_ext_ascend.logs import logger
from vllm_ext_ascend.weights.layouts import LAYOUTS, layout_of, method_of


def resolve(config: VllmConfig, asked: settings.Settings) -> None:
    """Runs in the front end. vLLM gives a drafter no overrides, so this hands it the setting."""
    speculative = config.speculative_config
    if speculative is None or speculative.method not in WITH_LAYERS:
        return
    drafter = speculative.draft_model_config
    if speculative.method in IN_BLOCKS and not _fit_block_drafter(
        config.model_config, drafter, asked
    ):
        return
    if not (asked.weights or asked.draft_weights):
        return
    convertible = speculative.method == "draft_model" and method_of(_declared(drafter)) in LAYOUTS
    if drafter.quantization not in (None, LOADER, METHOD) and not (uses_mtp(config) or convertible):
        logger.info("The drafter stays in its own quantization, %s", drafter.quantization)
        return
    setattr(drafter.hf_config, KEY, {"weights": "int8"})
    settings.resolve(drafter.hf_config, drafter.model, drafter.revision)
    if drafter.quantization != METHOD:
        drafter.quantization = LOADER


def _fit_block_drafter(target: ModelConfig, drafter: ModelConfig, asked: settings.Settings) -> bool:
    """Return whether it has a checkpoint of its own."""
    if asked.weights and picks_candidates(drafter.hf_config.to_dict()):
        settings.keep(target.hf_config, dense_tables=True)  # It takes no other output layer.
    if drafter.model == target.model:
        settings.keep(drafter.hf_config, dense_tables=True)  # It reads rows of its small ones.
        if asked.draft_weights:
            raise InputError(
                f"{KEY}.draft_weights cannot work with a DSpark in the model's own checkpoint, "
                'which is held as the model is; drop it, or set "weights"'
            )
        return False
    if drafter.quantization in (LOADER, METHOD) and _declared(drafter):
        raise InputError(
            f"the drafter {drafter.model} is quantized, but this plugin loads DFlash and DSpark "
            f'only from dense files; use those, and set {KEY}.draft_weights to "int8"'
        )
    return True


def config_for(config: VllmConfig, model: ModelConfig) -> VllmConfig:
    """Return the config to build a model with. MTP and EAGLE are handed their target's."""
    from vllm_ext_ascend.layers.config import ExtAscendConfig

    asked = settings.kept(model.hf_config, "settings") or {}
    ours = isinstance(config.quant_config, ExtAscendConfig)
    if ours and model is not config.model_config and has_own_dspark(config):
        config = copy.copy(config)
        config.quant_config = copy.copy(config.quant_config)
        config.quant_config.drafts_blocks = True
        return config
    if model is config.model_config or not asked.get("weights"):
        return config
    if uses_mtp(config) and ours:
        quantization = copy.copy(config.quant_config)
        quantization.options = replace(quantization.options, int8_weights=True)
    else:
        declared = _declared(config.model_config if uses_mtp(config) else model)
        quantization = ExtAscendConfig(
            layout_of(declared) if method_of(declared) in LAYOUTS else None
        )
        quantization.maybe_update_config(model.model, model.hf_config, model.revision)
    config = copy.copy(config)
    config.quant_config = quantization
    return config


def _declared(model: ModelConfig) -> dict:
    return model.model_arch_config.quantization_config or {}
