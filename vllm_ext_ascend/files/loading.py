"""Check a checkpoint's tensors against a model, and name the one that is at fault."""

from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from typing import TypeVar

import torch

from vllm_ext_ascend.errors import InputError, first_line
from vllm_ext_ascend.files.values import check_values

Weights = Iterable[tuple[str, torch.Tensor]]
Shapes = Mapping[str, Sequence[int]]
RESTORE = "restore the checkpoint, or use the config.json that belongs to it"
_Result = TypeVar("_Result")
# How loaders object to a tensor. RuntimeError is left out, as it may mean that memory ran out.
_OBJECTIONS = (AssertionError, AttributeError, IndexError, KeyError, TypeError, ValueError)


def load_checked(load: Callable[[Weights], _Result], weights: Weights) -> _Result:
    """Return `load(weights)`. Check each tensor's values, and blame it if `load` fails on it."""
    current = None

    def checked() -> Iterator[tuple[str, torch.Tensor]]:
        nonlocal current
        for name, tensor in weights:
            check_values(name, tensor)
            current = name, tuple(tensor.shape)
            yield name, tensor
            current = None

    try:
        return load(checked())
    except _OBJECTIONS as error:
        if current is None or isinstance(error, InputError):
            raise
        name, shape = current
        cause = first_line(error).partition(". ")[0]
        raise InputError(f"{name} {shape} is surplus or misshapen ({cause}); {RESTORE}") from error


def require_all(needed: Iterable[str], found: Container[str]) -> None:
    if missing := [name for name in needed if name not in found]:
        more = f" (and {len(missing) - 1} more)" if len(missing) > 1 else ""
        raise InputError(f"{missing[0]} is missing{more}; {RESTORE}")


def require_shape(name: str, found: Sequence[int], needed: Sequence[int]) -> None:
    if tuple(found) != tuple(needed):
        raise InputError(f"{name} has shape {tuple(found)}, not {tuple(needed)}; {RESTORE}")


def require_exactly(needed: Shapes, found: Shapes) -> None:
    """For a loader that knows every name and shape beforehand."""
    for name, shape in found.items():
        if name not in needed:
            raise InputError(f"{name} is surplus: the model has no such tensor; {RESTORE}")
        require_shape(name, shape, needed[name])
    require_all(needed, found)
