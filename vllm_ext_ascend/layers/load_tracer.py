"""Watch a model's own loader, to learn which tensors it copies and which memory it fills.

The names that a loader reports say neither: they leave out experts and the parts of a fused layer.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from vllm.model_executor.models.utils import WeightsMapper

from vllm_ext_ascend.files.loading import Weights

_SOURCES = "ext_ascend_sources"  # On a tensor: the stored ones from which it was computed.
_WRITES = ("copy_", "fill_", "__setitem__")
# By these, too, a model comes to hold a tensor's values.
_KEEPS = frozenset((*_WRITES, "__set__", "detach", "item", "tolist", "numpy"))


class LoadTracer(TorchFunctionMode):
    def __init__(self, parameters: Iterable[torch.Tensor]) -> None:
        super().__init__()
        self.offered: list[str] = []
        self.current = ""  # The tensor that the loader has in hand.
        self.taken: set[str] = set()
        self.declined: set[str] = set()  # The model's class says that it has no use for these.
        # For each parameter's memory: the number of bytes written, by where they start.
        self._writes: dict[int, dict[int, int]] = {_memory(each): {} for each in parameters}

    def watch(self, load: Callable[[Weights], Any], weights: Weights) -> Any:
        """Return `load(weights)`."""
        original = WeightsMapper.apply

        def apply(mapper: WeightsMapper, pairs: Weights) -> Weights:
            for pair in pairs:
                if not (mapped := list(original(mapper, [pair]))):
                    self.declined.update(_sources(pair))
                yield from mapped

        WeightsMapper.apply = apply
        try:
            with self:
                return load(self._marked(weights))
        finally:
            WeightsMapper.apply = original

    def writes(self, parameter: torch.Tensor) -> Sequence[int]:
        """Return the bytes of each distinct piece that was written."""
        return list(self._writes.get(_memory(parameter), {}).values())

    def _marked(self, weights: Weights) -> Weights:
        for name, tensor in weights:
            self.offered.append(name)
            setattr(tensor, _SOURCES, {name})
            self.current = name
            yield name, tensor
            self.current = ""

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **kwargs or {})
        name = getattr(function, "__name__", "")
        if name in _WRITES and (writes := self._writes.get(_memory(args[0]))) is not None:
            piece = args[0][args[1]] if name == "__setitem__" else args[0]
            writes[piece.data_ptr()] = max(piece.nbytes, writes.get(piece.data_ptr(), 0))
        if name in _KEEPS:
            self.taken.update(_sources(args))
        elif (outputs := _tensors([result])) and (sources := _sources(args)):
            if _memory(outputs[0]) in self._writes:  # Computed into a parameter.
                self.taken.update(sources)
            for output in outputs:
                setattr(output, _SOURCES, sources)
        return result


def _memory(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _tensors(values: Iterable[Any]) -> list[torch.Tensor]:
    nested = (value if isinstance(value, (list, tuple)) else (value,) for value in values)
    return [value for group in nested for value in group if isinstance(value, torch.Tensor)]


def _sources(values: Iterable[Any]) -> set[str]:
    return {name for tensor in _tensors(values) for name in getattr(tensor, _SOURCES, ())}
