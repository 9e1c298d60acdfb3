"""What depends on vLLM's version: the names that the plugin wraps or rebinds."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any


def wrap(owner: object, name: str, wrapper: Callable[..., Any]) -> None:
    """Route calls of `owner.name` through `wrapper`, which takes the original first."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    setattr(owner, name, wrapped)


@contextlib.contextmanager
def rebound(module: ModuleType, **replacements: object) -> Iterator[None]:
    """Make an upstream constructor build other classes, since it takes none as arguments."""
    if gone := [name for name in replacements if not hasattr(module, name)]:
        raise RuntimeError(f"{module.__name__} no longer has {gone[0]}; install vLLM 0.30")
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
