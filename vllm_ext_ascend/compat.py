"""What depends on vLLM's version, and the tools that wrap or rebind its names."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from importlib import import_module, metadata
from types import ModuleType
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


def wrap(owner: object, name: str, wrapper: Callable[..., Any]) -> None:
    """Pass calls of `owner.name` through `wrapper`, which takes the original first."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    setattr(owner, name, wrapped)


@contextlib.contextmanager
def rebound(module: ModuleType, **replacements: object) -> Iterator[None]:
    """Make an upstream constructor build other classes, since it takes none as arguments."""
    if gone := [name for name in replacements if not hasattr(module, name)]:
        raise RuntimeError(f"{module.__name__} no longer has {gone[0]}; reinstall vLLM")
    originals = {name: getattr(module, name) for name in replacements}
    vars(module).update(replacements)
    try:
        yield
    finally:
        vars(module).update(originals)


def overriding(layer: type, **fixed: object) -> Callable[..., Any]:
    """Return a constructor of `layer` in which `fixed` wins, however the caller passes them."""
    signature = inspect.signature(vars(layer)["__init__"])

    def build(*args: Any, **kwargs: Any) -> Any:
        _, *given = signature.bind(None, *args, **kwargs).arguments.items()
        return layer(**dict(given) | fixed)

    return build
