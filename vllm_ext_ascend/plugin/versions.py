"""What depends on vLLM's version. Any release from the floor on is tried."""

import functools
import os
import sys
from importlib import import_module, metadata, util
from typing import Any

from vllm_ext_ascend.errors import InputError
from vllm_ext_ascend.logs import logger

FLOOR = "0.30"
# The tests run whole engines of these.
TESTED = ("0.30", "0.35", "0.36")
USE_A_TESTED_ONE = f"upgrade vllm-ext-ascend, or install vLLM {TESTED[-1]} or {FLOOR}"
_WARNED = "EXT_ASCEND_VERSION_WARNED"  # In the environment, so that workers stay quiet.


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


def is_older(line: str, other: str) -> bool:
    """A checkout with no tags calls itself 0.1.dev or dev, and is taken to be new."""
    from packaging.version import Version

    return line not in ("0.1", "dev") and Version(line) < Version(other)


def before(line: str) -> bool:
    return is_older(vllm_line(), line)


def require_supported(feature: str) -> None:
    if before(FLOOR):
        raise InputError(f"{feature} cannot work on vLLM {vllm_line()}; install {FLOOR} or later")


def warn_if_untested() -> None:
    if vllm_line() in TESTED or _WARNED in os.environ:
        return
    os.environ[_WARNED] = "1"
    if before(FLOOR):
        logger.warning("vllm-ext-ascend is off: it needs vLLM %s or later", FLOOR)
    else:
        logger.warning(
            "vllm-ext-ascend is not tested on vLLM %s. It refuses a feature whose hooks do not "
            "fit; `vllm-ext-ascend doctor` lists them.",
            vllm_line(),
        )


def scales_latent_norms() -> bool:
    """Whether upstream's LongCat-Flash scales them itself as they load."""
    return not before("0.32")


def prefills_float16_delta_nets() -> bool:
    """Whether vllm-ascend reads a float16 model's prompts with Triton, not with its BF16 kernel."""
    return not before("0.35")


def has_custom_norm() -> bool:
    """Whether vllm-ascend's Gemma norm adds a residual by an operator of its own, not CANN's."""
    return before("0.35") and import_module("vllm_ascend.utils").enable_custom_op()


def has_exllama() -> bool:
    """Whether vLLM is known to have this kernel, which takes int4 in groups of 16 in float16."""
    return before("0.31")


def memory_share(cache: Any) -> float:
    """From 0.35 on, `gpu_memory_utilization` is None unless the user gives it."""
    return getattr(cache, "resolved_gpu_memory_utilization", cache.gpu_memory_utilization)


def is_plain_attention(group: Any) -> bool:
    """Whether a group of the cache holds a key and a value for each token, and no other layout."""
    home = import_module("vllm.v1.kv_cache_interface")
    if before("0.35"):
        return type(group.kv_cache_spec) is home.FullAttentionSpec
    vendors = sys.modules.get("vllm_ascend.core.kv_cache_compat")
    plain = {home.AttentionSpec, getattr(vendors, "FullAttentionSpec", None)}
    return all(type(spec) in plain for spec in group.kv_cache_specs.values())


def drafts_from_hidden_states(speculative: Any) -> bool:
    """As EAGLE and MTP do. vLLM then computes the last block of a cache hit again."""
    if hasattr(speculative, "use_eagle"):
        return speculative.use_eagle()
    return speculative.uses_target_hidden_states


def load_chat_template(template: str | None) -> str | None:
    home = "entrypoints" if before("0.32") else "renderers"
    return import_module(f"vllm.{home}.chat_utils").load_chat_template(template)


def add_serve_options(parser: Any) -> Any:
    home = "common" if util.find_spec("vllm.entrypoints.common") else "launchers"
    return import_module(f"vllm.entrypoints.{home}.cli_args").make_arg_parser(parser)


def qwen3_5_module() -> str:
    """From 0.34 on, each kind of device has classes of its own."""
    return f"vllm.{'model_executor.models' if before('0.34') else 'models'}.qwen3_5"


def qwen3_5_class() -> Any:
    return import_module(qwen3_5_module()).Qwen3_5ForConditionalGeneration
