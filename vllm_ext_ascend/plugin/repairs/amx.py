"""Faults that vLLM's CPU backend has only on a Xeon with AMX."""

import os
from collections.abc import Callable
from typing import Any

import torch
from vllm.platforms import current_platform
from vllm.v1.attention.backends.registry import AttentionBackendEnum

from vllm_ext_ascend.constants import LOADER
from vllm_ext_ascend.errors import InputError
from vllm_ext_ascend.logs import logger

_ROUNDS = "VLLM_CPU_INT4_W4A8"


def request_tiles(original: Callable[..., None], worker: Any) -> None:
    """Linux lends a process the tile registers on request, and kills one that has not asked.

    vLLM's attention counts on oneDNN to have asked, but not every model calls oneDNN.
    """
    torch.cpu._init_amx()
    original(worker)


def keep_inputs_exact(original: Callable[..., None], worker: Any) -> None:
    """vLLM would round a W4A16 layer's inputs to int8, with one scale a token.

    One outlier then turns a token's other inputs into zeros.
    """
    if torch.cpu._is_amx_tile_supported():
        os.environ.setdefault(_ROUNDS, "0")
    original(worker)


def refuse_rounded_experts(
    original: Callable[..., None], experts: Any, *args: Any, **kwargs: Any
) -> None:
    """vLLM's kernel for W4A16 experts rounds in the same way, and ignores that variable."""
    if os.environ.get(_ROUNDS, "0") == "0":
        raise InputError(
            "vLLM's AMX kernel rounds the inputs of W4A16 experts to int8, which ruins a "
            f"model with outliers; pass --quantization {LOADER}, or set {_ROUNDS}=1 to accept that"
        )
    original(experts, *args, **kwargs)


def choose_latent_attention(config: Any) -> None:
    """vLLM gives its AMX kernels every dtype, and they read each as BF16.

    A drafter gets a copy of the config, which comes through here too.
    """
    model, attention = config.model_config, config.attention_config
    if not (current_platform.is_cpu() and torch.cpu._is_amx_tile_supported()):
        return
    if model is None or not model.use_mla or model.dtype == torch.bfloat16:
        return
    if attention.backend is AttentionBackendEnum.AMX_MLA:
        raise InputError(
            f"the AMX_MLA attention backend would answer wrongly in {model.dtype}; "
            "pass --dtype bfloat16, or choose no backend"
        )
    if attention.backend is not AttentionBackendEnum.CPU_MLA:
        logger.info("Latent attention uses AMX only with --dtype bfloat16, not in %s", model.dtype)
        attention.backend = AttentionBackendEnum.CPU_MLA
