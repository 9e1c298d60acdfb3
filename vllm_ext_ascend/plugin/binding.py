"""Hooks that check their targets, and features that are refused if a hook cannot bind.

Every vLLM process reads this, so it imports nothing heavy, and no module of vLLM.
"""

import functools
import inspect
import pkgutil
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

from vllm_ext_ascend.errors import InputError, first_line
from vllm_ext_ascend.logs import logger
from vllm_ext_ascend.patching import after_import, wrap
from vllm_ext_ascend.plugin import targets, versions


@dataclass(eq=False)
class Binding:
    """Something that is done to `target`, written `module:name`, once its module is imported."""

    target: str
    when: Callable[[], bool] = field(default=lambda: True, kw_only=True)
    _failure: str | None = field(default=None, init=False)
    _watchers: list[Callable[[str], None]] = field(default_factory=list, init=False)

    @property
    def module(self) -> str:
        return self.target.partition(":")[0]

    def applies(self) -> bool:
        """One that is for vllm-ascend does not apply without it."""
        return targets.exists(self.module.partition(".")[0]) and self.when()

    def install(self) -> None:
        if self.applies():
            after_import(self.module, self._try_to_bind)

    def problem(self) -> str | None:
        """Say why it cannot work. A module that is not imported yet is judged by its source."""
        return self._failure or (None if self.module in sys.modules else targets.gone(self.target))

    def watch(self, report: Callable[[str], None]) -> None:
        """Report a problem now, or as soon as one shows."""
        if problem := self.problem():
            report(problem)
        elif report not in self._watchers:
            self._watchers.append(report)

    def _try_to_bind(self, _: ModuleType) -> None:
        try:
            self._bind(pkgutil.resolve_name(self.target))
        except (AttributeError, ImportError, KeyError, TypeError) as error:
            self._fail(error)

    def _fail(self, error: Exception) -> None:
        self._failure = targets.gone(self.target) or f"{self.target} changed ({first_line(error)})"
        for report in self._watchers:
            report(self._failure)

    def _bind(self, target: Any) -> None:
        raise NotImplementedError


@dataclass(eq=False)
class Registration(Binding):
    """`action` adds to the registry that `target` names, unless what it `needs` is gone."""

    action: Callable[[Any], object]
    needs: Sequence[str] = ()

    def problem(self) -> str | None:
        return super().problem() or next(filter(None, map(targets.gone, self.needs)), None)

    def _bind(self, target: Any) -> None:
        if not self.problem():
            self.action(target)


@dataclass(eq=False)
class Private(Binding):
    """`user`, a module of this package, reads or replaces a `name` that `target` defines."""

    name: str
    user: str

    def install(self) -> None:
        """There is nothing to bind."""

    def problem(self) -> str | None:
        return targets.gone(self.target) or targets.lacks(self.target, self.name)


def private(
    user: str, target: str, *names: str, when: Callable[[], bool] = lambda: True
) -> list[Private]:
    """Declare names that are no part of a class's or a module's interface. A lint asks for it."""
    return [Private(target, name, user, when=when) for name in names]


@dataclass(eq=False)
class Hook(Binding):
    """Calls of `target` go through `wrapper`, which takes the original first.

    `wrapper` is a `module:name` within this package. It is imported at the first call, or with
    the target if that is `traced` by torch.compile, which cannot import. It must name the target's
    parameters as the target does. If it does not fit, the target runs as if there were no hook.
    """

    wrapper: str
    reason: str
    traced: bool = False
    _original: Callable[..., Any] | None = field(default=None, init=False)
    _loaded: Callable[..., Any] | None = field(default=None, init=False)

    def problem(self) -> str | None:
        if self._original:
            self._load()
        return super().problem()

    def _bind(self, target: Any) -> None:
        module, _, path = self.target.partition(":")
        *owners, name = path.split(".")
        self._original, owner = target, functools.reduce(getattr, owners, sys.modules[module])
        wrap(owner, name, self._load() if self.traced else lambda *a, **k: self._load()(*a, **k))

    def _load(self) -> Callable[..., Any]:
        if self._loaded is None and self._failure is None:
            try:
                self._loaded = self._fitted(pkgutil.resolve_name(f"vllm_ext_ascend.{self.wrapper}"))
            except (AttributeError, ImportError, TypeError) as error:
                self._fail(error)
        return self._loaded or _call

    def _fitted(self, wrapper: Callable[..., Any]) -> Callable[..., Any]:
        _check_fit(wrapper, self._original, method="." in self.target.partition(":")[2])
        return wrapper


class After(Hook):
    """`wrapper` takes only the object, each time that its method `target` has run."""

    def _fitted(self, wrapper: Callable[..., Any]) -> Callable[..., Any]:
        def run(original: Callable[..., Any], owner: Any, /, *args: Any, **kwargs: Any) -> Any:
            result = original(owner, *args, **kwargs)
            wrapper(owner)
            return result

        return run


def _call(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return original(*args, **kwargs)


def _check_fit(wrapper: Callable[..., Any], target: Any, method: bool) -> None:
    """Raise TypeError unless the wrapper takes each of the target's parameters for what it is."""
    ours = [*inspect.signature(wrapper).parameters.values()][1 + method :]
    theirs = [*inspect.signature(target).parameters.values()][method:]
    named, wanted = (
        [p.name for p in side if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        for side in (ours, theirs)
    )
    shared = min(len(named), len(wanted))
    longer, shorter = (ours, theirs) if len(named) > shared else (theirs, ours)
    absorbed = len(shorter) > shared or len(longer) == shared
    if named[:shared] != wanted[:shared] or not absorbed:
        raise TypeError(f"it takes {', '.join(wanted)}, not {', '.join(named)}")


@dataclass(eq=False)
class Feature:
    """`used` says whether a `VllmConfig` needs it. Only speed or metrics may be `optional`."""

    name: str
    bindings: Sequence[Binding]
    used: Callable[[Any], object] = lambda _: False
    optional: bool = False

    def problem(self) -> str | None:
        return next(filter(None, (b.problem() for b in self.bindings if b.applies())), None)

    def require(self) -> None:
        """Refuse it, or warn if it is optional, now or as soon as a hook fails in this process."""
        for binding in self.bindings:
            if binding.applies():
                binding.watch(self._report)

    def _report(self, problem: str) -> None:
        cause = f"{self.name} cannot work on vLLM {versions.vllm_line()}: {problem}"
        if not self.optional:
            raise InputError(f"{cause}; {versions.USE_A_TESTED_ONE}")
        _warn_once(f"{cause}. The server runs without that.")


_warn_once = functools.cache(logger.warning)
