"""Tell when a running engine's weights may have changed, so that what came from them ends too."""

import hashlib
import uuid
from collections.abc import Callable
from typing import Any

from vllm import envs
from vllm.config import VllmConfig

_version = ""


def last_reload() -> str:
    return _version


def weights_version(config: VllmConfig) -> str:
    """Return a value that stays the same for as long as the weights do."""
    # Only development mode has routes that change them. Another front end may then get the call.
    unseen = envs.VLLM_SERVER_DEV_MODE and config.parallel_config._api_process_count > 1
    return uuid.uuid4().hex if unseen else _version


def cache_salt(config: VllmConfig, salt: str | None = None, adapter: str = "") -> str | None:
    """Return the salt of a decision's prefix cache and priors. `adapter` is new at each load.

    vLLM keeps its prefix cache through a reload, and knows an adapter's blocks by its name.
    """
    source = weights_version(config), adapter
    return hashlib.sha256(repr((source, salt)).encode()).hexdigest() if any(source) else salt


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
        _version = uuid.uuid4().hex
