"""What the plugin adds as vLLM settles its config and builds a model."""

from collections.abc import Callable
from typing import Any

from torch import nn
from vllm.config import ModelConfig, VllmConfig, set_current_vllm_config

from vllm_ext_ascend import settings
from vllm_ext_ascend.cache import lifecycle as cache
from vllm_ext_ascend.constants import LOADER, METHOD
from vllm_ext_ascend.decisions import startup as decisions
from vllm_ext_ascend.draft import spec as draft_spec
from vllm_ext_ascend.draft import weights as draft_weights
from vllm_ext_ascend.head import spec as head_spec
from vllm_ext_ascend.models import loaders, startup, targets
from vllm_ext_ascend.models.drafter import Drafter
from vllm_ext_ascend.plugin import versions
from vllm_ext_ascend.plugin.drafting import config as draft_length
from vllm_ext_ascend.plugin.v0_30 import glm_indexer
from vllm_ext_ascend.weights.compressed_tensors import check_takes_adapters


def read_settings(original: Callable[..., None], config: VllmConfig) -> None:
    """Runs in the front end, before any worker starts."""
    model = config.model_config
    first_time = model is not None and not getattr(model, "config_updated", False)
    original(config)
    if first_time:
        if isinstance(model.hf_overrides, dict):
            settings.refuse_misplaced(model.hf_overrides)
        asked = settings.resolve(model.hf_config, model.model, model.revision)
        draft_weights.resolve(config, asked)
        _check_loaders(config, asked)
        if versions.before("0.31") and model.quantization in (METHOD, LOADER):
            glm_indexer.refuse_long_contexts(model)
        if config.lora_config:
            check_takes_adapters(model.model_arch_config.quantization_config or {})
        if asked.cache:
            cache.resolve(config)
        decisions.resolve(config, asked)
        draft_spec.resolve(config, asked)
        startup.prepare(config)
        if asked.draft_length:
            draft_length.prepare(config)


def _check_loaders(config: VllmConfig, asked: settings.Settings) -> None:
    """Refuse a loader under which `create_model` below would silently not run, or not fit."""
    if asked.compact_head:
        loaders.require_checkpoint(config.load_config, "a compact head")
    models = [(config.model_config, config.load_config)]
    if config.speculative_config is not None:
        models.append((config.speculative_config.draft_model_config, loaders.of_drafter(config)))
    for model, load_config in models:
        if model is not None and model.quantization in (METHOD, LOADER):
            loaders.require_checkpoint(load_config, f"quantization {model.quantization}")
            if load_config.load_format != "auto":  # It says which files are read.
                settings.keep(model.hf_config, load_format=load_config.load_format)


def create_model(
    original: Callable[..., nn.Module],
    loader: Any,
    vllm_config: VllmConfig,
    model_config: ModelConfig,
    prefix: str = "",
) -> nn.Module:
    """Runs in each worker, on whichever class won the architecture's name."""
    from vllm.model_executor.model_loader.reload import record_metadata_for_reloading

    from vllm_ext_ascend.head.install import install_compact_head
    from vllm_ext_ascend.layers.audit import check_loading
    from vllm_ext_ascend.layers.config import ExtAscendConfig
    from vllm_ext_ascend.layers.model import fit_layers, prepare
    from vllm_ext_ascend.layers.room import require_room
    from vllm_ext_ascend.plugin.v0_30 import deepseek_names

    if model_config is vllm_config.model_config and model_config.runner_type != "draft":
        require_room(vllm_config)
    vllm_config = draft_weights.config_for(vllm_config, model_config)
    if isinstance(quantization := vllm_config.quant_config, ExtAscendConfig):
        deepseek_names.declare(quantization, vllm_config.model_config.hf_text_config.model_type)
    model = original(loader, vllm_config, model_config, prefix)
    if not isinstance(model, Drafter):
        if model_config is vllm_config.model_config and model_config.runner_type != "draft":
            targets.remember(model, vllm_config)
    elif all(map(loaders.reads_checkpoint, (loader.load_config, loaders.of_drafter(vllm_config)))):
        # Both, as netloader falls back to the default loader and must match its peers even then.
        model.share_tables_with(targets.target_of(vllm_config))
    quantized = isinstance(quantization, ExtAscendConfig)
    whole = loader.load_config.load_format != "dummy"
    if model_config is not vllm_config.model_config:
        # A drafter. Its modules repeat the target's names, so the checks below would misread it.
        if quantized and (
            draft_spec.uses_mtp(vllm_config) or draft_spec.has_own_dspark(vllm_config)
        ):
            prepare(model, quantization, model_config)
            converter = fit_layers(model, quantization, model_config.dtype, drafter=True)
            check_loading(model, quantization, converter, whole, drafter=True)
        return model
    head = head_spec.resolved(model_config)
    if not (quantized or head):
        return model
    with set_current_vllm_config(vllm_config):
        if quantized:
            prepare(model, quantization, model_config)
            converter = fit_layers(model, quantization, model_config.dtype)
        if head:
            install_compact_head(model, head, model_config)
        if quantized:
            check_loading(model, quantization, converter, whole)
        record_metadata_for_reloading(model)
    return model
