"""Read LongCat-Flash's published config, which has no `model_type`, without its remote code."""

from collections.abc import Callable
from typing import Any


def parse_config(
    original: Callable[..., tuple[dict, Any]], parser: Any, model: Any, *args: Any, **kwargs: Any
) -> tuple[dict, Any]:
    """Step in only where vLLM gives up, so that `--trust-remote-code` keeps its meaning."""
    try:
        return original(parser, model, *args, **kwargs)
    except (RuntimeError, ValueError):
        from transformers import LongcatFlashConfig

        source = {key: kwargs[key] for key in ("revision", "token") if key in kwargs}
        values, _ = LongcatFlashConfig.get_config_dict(model, **source)
        if "model_type" in values or values.get("architectures") != ["LongcatFlashForCausalLM"]:
            raise
    return values, LongcatFlashConfig.from_dict(dict(values), name_or_path=str(model))
