"""Tell a head file or a draft vocabulary from the weights that it lies beside."""

import inspect
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open


def is_side_file(path: Path) -> bool:
    """Both hold `token_ids`, and no tensor of a module."""
    try:
        with safe_open(path, "numpy") as file:
            names = file.keys()
    except (SafetensorError, OSError):  # Whoever loads the file says what is wrong with it.
        return False
    return "token_ids" in names and not any("." in name for name in names)


def prepare_weights(original: Callable[..., Any], *args: Any, **kwargs: Any) -> tuple[Any, ...]:
    folder, files, *others = original(*args, **kwargs)
    if weights := _weights(files):
        return folder, weights, *others
    # The only safetensors were side files, and they hid weights of an older format.
    call = inspect.signature(original).bind(*args, **kwargs)
    call.arguments["allow_patterns_overrides"] = ["*.bin", "*.pt"]
    return original(*call.args, **call.kwargs)


def prepare_streamed_weights(original: Callable[..., Any], *args: Any, **kwargs: Any) -> list[str]:
    return _weights(original(*args, **kwargs))


def _weights(files: Iterable[str]) -> list[str]:
    return [f for f in files if not (f.endswith(".safetensors") and is_side_file(Path(f)))]
