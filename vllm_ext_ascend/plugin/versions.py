"""What depends on vLLM's version."""

import functools
from importlib import import_module, metadata
from typing import Any

from vllm_ext_ascend.errors import InputError

SUPPORTED = ("0.30", "0.35")


def release_line(version: str) -> str:
    """Return 0.30 for 0.30.1+cpu."""
    return ".".join(version.split(".")[:2])


@functools.cache
def vllm_line() -> str:
    """Return the installed vLLM's release line, if possible without importing it."""
    try:
        version = metadata.version("vllm")
    except metadata.PackageNotFoundError:  # A build under another name.
        version = import_module("vllm").__version__
    return release_line(version)


def require_supported(feature: str) -> None:
    if vllm_line() not in SUPPORTED:
        raise InputError(
            f"{feature} cannot work on vLLM {vllm_line()}; install vLLM {' or '.join(SUPPORTED)}"
        )


def has_v1_sampler() -> bool:
    return vllm_line() == "0.30"


def loses_recurrent_states() -> bool:
    """Whether a step with fewer drafts than usual continues from the wrong state."""
    return vllm_line() == "0.30"


def takes_cpu_patches() -> bool:
    return vllm_line() == "0.30"


def needs_model_type() -> bool:
    """Whether vLLM cannot tell LongCat-Flash's from its architecture."""
    return vllm_line() == "0.30"


def scales_latent_norms() -> bool:
    """Whether upstream's LongCat-Flash scales them itself as they load."""
    return vllm_line() != "0.30"


def prefills_float16_delta_nets() -> bool:
    """Whether vllm-ascend reads a float16 model's prompts with Triton, not with its BF16 kernel."""
    return vllm_line() != "0.30"


def is_plain_attention(group: Any) -> bool:
    """Whether a group of the cache holds a key and a value for each token, and no other layout."""
    home = import_module("vllm.v1.kv_cache_interface")
    if vllm_line() == "0.30":
        return type(group.kv_cache_spec) is home.FullAttentionSpec
    return {type(spec) for spec in group.kv_cache_specs.values()} == {home.AttentionSpec}


def load_chat_template(template: str | None) -> str | None:
    home = "entrypoints" if vllm_line() == "0.30" else "renderers"
    return import_module(f"vllm.{home}.chat_utils").load_chat_template(template)


def qwen3_5_class() -> Any:
    """From 0.35 on, each kind of device has classes of its own."""
    home = "model_executor.models" if vllm_line() == "0.30" else "models"
    return import_module(f"vllm.{home}.qwen3_5").Qwen3_5ForConditionalGeneration
