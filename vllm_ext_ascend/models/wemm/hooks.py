"""Serve WeMM with its own input format, if it is quantized or its architecture is asked for."""

import functools
from collections.abc import Callable
from typing import Any

from vllm import ModelRegistry
from vllm.config import ModelConfig, VllmConfig
from vllm.model_executor.models.config import MODELS_CONFIG_MAP
from vllm.renderers.registry import RendererRegistry

from vllm_ext_ascend.compat import wrap
from vllm_ext_ascend.constants import METHOD
from vllm_ext_ascend.errors import InputError
from vllm_ext_ascend.models.wemm import ARCHITECTURE, is_wemm

_DIMENSIONS = (64, 128, 256, 512, 1024)


@functools.cache
def install() -> None:
    ModelRegistry.register_model(ARCHITECTURE, f"{__package__}.engine:{ARCHITECTURE}")
    MODELS_CONFIG_MAP[ARCHITECTURE] = MODELS_CONFIG_MAP["Qwen3_5ForConditionalGeneration"]
    wrap(VllmConfig, "try_verify_and_update_config", _check_config)
    wrap(RendererRegistry, "load_renderer", _load_renderer)


def _applies(model: ModelConfig | None) -> bool:
    # A BF16 WeMM under Qwen3.5's name runs without this plugin, so its answers must not change.
    return (
        model is not None
        and is_wemm(vars(model.hf_config))
        and (model.quantization == METHOD or model.architecture == ARCHITECTURE)
    )


def _check_config(original: Callable[..., None], config: VllmConfig) -> None:
    original(config)
    model = config.model_config
    if not _applies(model):
        return
    if model.runner_type != "pooling":
        raise InputError("WeMM is an embedding model; pass --runner pooling")
    if model.pooler_config.enable_chunked_processing:
        raise InputError(
            "chunks of a WeMM input have no <embedding>; drop enable_chunked_processing"
        )
    if model.skip_tokenizer_init:
        raise InputError("WeMM's input format needs the tokenizer; drop --skip-tokenizer-init")
    if not model.is_matryoshka:
        width = model.get_hidden_size()
        model.hf_config.matryoshka_dimensions = [*(d for d in _DIMENSIONS if d < width), width]


def _load_renderer(
    original: Callable[..., Any],
    registry: RendererRegistry,
    renderer_mode: str,
    config: VllmConfig,
    tokenizer: Any,
) -> Any:
    if not _applies(config.model_config):
        return original(registry, renderer_mode, config, tokenizer)
    from vllm_ext_ascend.models.wemm.renderer import WeMMRenderer

    return WeMMRenderer(config, tokenizer)
