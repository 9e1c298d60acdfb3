"""Tell when a running engine's weights may have changed, so that what came from them ends too."""

from collections.abc import Callable
from typing import Any

from vllm import envs
from vllm.config import VllmConfig

_version = object()


def weights_version(config: VllmConfig) -> object:
    """Return a value that stays the same for as long as the weights do."""
    # Only development mode has routes that change them. Another front end may then get the call.
    unseen = envs.VLLM_SERVER_DEV_MODE and config.parallel_config._api_process_count > 1
    return object() if unseen else _version


def note_call(
    original: Callable[..., Any], engine: Any, method: Any, *args: Any, **kwargs: Any
) -> Any:
    try:
        return original(engine, method, *args, **kwargs)
    finally:
        _note(method)


async def note_async_call(
    original: Callable[..., Any], engine: Any, method: Any, *args: Any, **kwargs: Any
) -> Any:
    try:
        return await original(engine, method, *args, **kwargs)
    finally:
        _note(method)


def _note(method: Any) -> None:
    """A function that the caller sends to the workers can change anything."""
    global _version
    if not isinstance(method, str) or "weight" in method or method == "apply_model":
        _version = object()
