"""Change vLLM's modules as they are imported, so that no process imports one for our sake."""

import contextlib
import functools
import inspect
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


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


def after_import(name: str, action: Callable[[ModuleType], object]) -> None:
    """Call `action` on a module: now if it is imported, or else as soon as it is."""
    if name in sys.modules:
        action(sys.modules[name])
        return
    if _watcher not in sys.meta_path:
        sys.meta_path.insert(0, _watcher)
    _watcher.waiting[name].append(action)


class _Watcher(MetaPathFinder):
    def __init__(self) -> None:
        self.waiting: defaultdict[str, list[Callable[[ModuleType], object]]] = defaultdict(list)

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self.waiting:
            return None
        others = (finder for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec is not None:
            wrap(spec.loader, "exec_module", self._execute)
        return spec

    def _execute(self, original: Callable[[ModuleType], Any], module: ModuleType) -> None:
        original(module)
        for action in self.waiting.pop(module.__name__, ()):
            action(module)


_watcher = _Watcher()
