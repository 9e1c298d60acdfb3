"""On a vLLM of another version: leave stock models alone, and refuse the plugin's features."""

import functools
import os
from collections.abc import Callable
from typing import Any

from vllm_ext_ascend import settings
from vllm_ext_ascend.constants import LOADER, METHOD
from vllm_ext_ascend.logs import logger
from vllm_ext_ascend.patching import wrap
from vllm_ext_ascend.plugin import versions

_WARNED = "EXT_ASCEND_VERSION_WARNED"  # In the environment, so that workers stay quiet.


@functools.cache
def install() -> None:
    if _WARNED not in os.environ:
        os.environ[_WARNED] = "1"
        supported = " and ".join(versions.SUPPORTED)
        logger.warning("vllm-ext-ascend is off: it supports vLLM %s only", supported)
    from vllm.engine.arg_utils import EngineArgs

    if hasattr(EngineArgs, "create_model_config"):
        wrap(EngineArgs, "create_model_config", _refuse_features)


def _refuse_features(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    try:
        model = original(*args, **kwargs)
    except ValueError as error:  # vLLM does not know these names.
        for name in (METHOD, LOADER, "WeMMEmbedding"):
            if name in str(error):
                versions.require_supported(name)
        raise
    asked = settings.parse(
        getattr(model.hf_config, settings.KEY, None), model.model, model.revision
    )
    if asked != settings.Settings():
        versions.require_supported(f"The {settings.KEY} setting")
    return model
