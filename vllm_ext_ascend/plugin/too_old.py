"""On a vLLM below the floor: leave stock models alone, and refuse the plugin's features."""

import functools
from collections.abc import Callable
from typing import Any

from vllm_ext_ascend import settings
from vllm_ext_ascend.constants import LOADER, METHOD
from vllm_ext_ascend.patching import wrap
from vllm_ext_ascend.plugin import versions


@functools.cache
def install() -> None:
    versions.warn_if_untested()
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
    if settings.of(model.hf_config, model.model, model.revision) != settings.Settings():
        versions.require_supported(f"The {settings.KEY} setting")
    return model
