"""Where the plugin enters vLLM.

vLLM has no extension point that works on any model with no flag, so three of its methods are
wrapped. Each wrapper does nothing unless a setting or an `fp8_int4` checkpoint asks for it.
Qwen3-Next and LongCat-Flash enter as registered subclasses.
"""

import functools
from collections.abc import Callable
from typing import Any

from torch import nn
from vllm.config import ModelConfig, VllmConfig, set_current_vllm_config
from vllm.model_executor.layers.quantization import register_quantization_config
from vllm.model_executor.model_loader.base_loader import BaseModelLoader
from vllm.model_executor.model_loader.reload import record_metadata_for_reloading
from vllm.model_executor.models import ModelRegistry
from vllm.sampling_params import SamplingParams

from vllm_ext_ascend import settings
from vllm_ext_ascend.compat import wrap
from vllm_ext_ascend.constants import METHOD
from vllm_ext_ascend.decisions import hooks as decision_hooks
from vllm_ext_ascend.draft import hooks as draft_hooks
from vllm_ext_ascend.draft import spec as draft_spec
from vllm_ext_ascend.head import spec
from vllm_ext_ascend.head.install import install_compact_head
from vllm_ext_ascend.head.requests import check_request
from vllm_ext_ascend.layers import hooks as layer_hooks
from vllm_ext_ascend.layers.config import Fp8Int4Config
from vllm_ext_ascend.layers.embedding import compress_embeddings
from vllm_ext_ascend.layers.loading import check_loading, check_modules
from vllm_ext_ascend.models import startup, targets


@functools.cache
def install() -> None:
    register_quantization_config(METHOD)(Fp8Int4Config)
    for architecture, path in startup.CLASSES.items():
        ModelRegistry.register_model(architecture, f"vllm_ext_ascend.models.{path}")
    wrap(VllmConfig, "try_verify_and_update_config", _read_settings)
    wrap(BaseModelLoader, "create_model", _create_model)
    wrap(SamplingParams, "verify", _verify_request)
    for hook in (*layer_hooks.HOOKS, *draft_hooks.HOOKS, *decision_hooks.HOOKS):
        hook.install()


def _read_settings(original: Callable[..., None], config: VllmConfig) -> None:
    """Runs in the front end, before any worker starts."""
    model = config.model_config
    first_time = model is not None and not getattr(model, "config_updated", False)
    original(config)
    if first_time:
        asked = settings.parse(getattr(model.hf_config, settings.KEY, None), model.model)
        spec.resolve(config, asked)
        draft_spec.resolve(config, asked)
        startup.prepare(config)


def _create_model(
    original: Callable[..., nn.Module],
    loader: BaseModelLoader,
    vllm_config: VllmConfig,
    model_config: ModelConfig,
    prefix: str = "",
) -> nn.Module:
    """Runs in each worker, on whichever class won the architecture's name."""
    model = original(loader, vllm_config, model_config, prefix)
    quantization = vllm_config.quant_config
    quantized = isinstance(quantization, Fp8Int4Config)
    if model_config is not vllm_config.model_config:
        # A drafter. Its modules repeat the target's names, so the checks below would misread it.
        if quantized and draft_spec.uses_mtp(vllm_config):
            compress_embeddings(model, quantization)
        return model
    targets.remember(model, vllm_config)
    head = spec.resolved(model_config)
    if not (quantized or head):
        return model
    with set_current_vllm_config(vllm_config):
        if quantized:
            compress_embeddings(model, quantization)
            check_modules(model, quantization)
        if head:
            install_compact_head(model, head, model_config)
        if quantized:
            check_loading(model, complete=loader.load_config.load_format != "dummy")
        record_metadata_for_reloading(model)
    return model


def _verify_request(
    original: Callable[..., None],
    params: SamplingParams,
    model_config: ModelConfig,
    *args: Any,
    **kwargs: Any,
) -> None:
    original(params, model_config, *args, **kwargs)
    if head := spec.resolved(model_config):
        check_request(params, head)
