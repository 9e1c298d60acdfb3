"""Run a Transformers model over some windows of tokens, with one decoder layer in memory."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

from vllm_ext_ascend.errors import InputError, first_line
from vllm_ext_ascend.quantizer.experts import UP, Matrix
from vllm_ext_ascend.quantizer.family import Family
from vllm_ext_ascend.quantizer.source import Source

_BATCH_TOKENS = 2048


class _LayerDoneError(Exception):
    """Ends the model's forward pass, and carries the layer's output."""


class Layerwise:
    """The model's own `forward` makes each layer's masks and positions.

    Finished layers only return the last one's output, and the pass ends after the current layer.
    """

    def __init__(
        self, source: Source, family: Family, windows: Sequence[list[int]], device: torch.device
    ) -> None:
        self.source, self.family, self.device = source, family, device
        stacks = {
            path: sum(parameter.numel() for parameter in module.parameters())
            for path, module in family.modules.items()
            if isinstance(module, torch.nn.ModuleList) and family.in_language_model(path)
        }
        self._stack = max(stacks, key=stacks.__getitem__)
        self.layers = family.modules[self._stack]
        inside, self._model = family.part_of(self._stack)
        self._model.eval()
        self._names: dict[int | None, list[str]] = defaultdict(list)
        for name in source.headers:
            if (path := family.locate(name)[0]) and path.startswith(f"{self._stack}."):
                self._names[int(path.removeprefix(f"{self._stack}.").split(".")[0])].append(name)
            elif path and path.startswith(inside):
                self._names[None].append(name)
        stored = source.dtype(next(n for n in self._names[0] if n in source.matrices_in))
        fast = stored == torch.bfloat16 and torch.cpu._is_avx512_bf16_supported()
        self.dtype = stored if device.type != "cpu" or fast else torch.float32
        self._batches = [batch.to(device) for batch in _batches(windows)]
        self._outputs: list[Any] = [None] * len(self._batches)
        self._current = 0
        self._make_buffers()
        self._load(self._names[None])

    def __iter__(self) -> Iterator[dict[Matrix, tuple[Any, torch.Tensor]]]:
        """Load each layer, and yield its matrices with their modules, to be changed in place."""
        for number, layer in enumerate(self.layers):
            matrices = self._load(self._names[number])
            layer.register_forward_hook(_stop)
            yield matrices
            matrices.clear()
            if number + 1 < len(self.layers):
                for batch, output in enumerate(self._pass()):
                    self._outputs[batch] = output
            layer._forward_hooks.clear()
            layer.to("meta")
            layer.forward = lambda *_, **__: self._outputs[self._current]

    def run(self) -> None:
        """Pass every window through the current layer, for the hooks on it."""
        for _ in self._pass():
            pass

    def _pass(self) -> Iterator[Any]:
        for number, batch in enumerate(self._batches):
            self._current = number
            try:
                self._model(input_ids=batch, use_cache=False)
            except _LayerDoneError as done:
                yield done.args[0]
            except (RuntimeError, LookupError, TypeError, ValueError) as error:
                raise InputError(
                    f"{type(self._model).__name__} cannot run a layer at a time on {self.device} "
                    f"({first_line(error)}); try another --device, or drop --calibrate"
                ) from error

    def _make_buffers(self) -> None:
        """Rotary tables and the like are computed, not stored."""
        for module in self._model.modules():
            if buffers := dict(module.named_buffers(recurse=False)):
                for name, buffer in buffers.items():
                    setattr(module, name, torch.zeros_like(buffer, device=self.device))
                self._model._init_weights(module)

    def _load(self, names: Iterable[str]) -> dict[Matrix, tuple[Any, torch.Tensor]]:
        views = {}
        for name in names:
            path, as_stored = self.family.locate(name)
            parent, _, leaf = (path or "").rpartition(".")
            module, tensor = self.family.modules[parent], self.source.read(name)
            held, matrices = getattr(module, leaf), self.source.matrices_in.get(name, [])
            if not isinstance(held, torch.nn.Parameter):
                setattr(module, leaf, tensor.to(self.device))
            elif held.ndim == 3 and matrices:
                if held.is_meta:
                    held = self._set(module, leaf, torch.empty_like(held, device=self.device))
                experts = held.mT if getattr(module, "is_transposed", False) else held
                for matrix in matrices:
                    _, number, projection = matrix.expert or ("", 0, "")
                    rows = slice(-matrix.rows, None) if projection in UP else slice(matrix.rows)
                    views[matrix] = module, experts[number, rows].copy_(matrix.cut_from(tensor))
            elif as_stored:
                held = self._set(module, leaf, tensor)
                views |= dict.fromkeys(matrices, (module, held))
            else:
                raise InputError(
                    f"Transformers rearranges {name}, so it cannot be calibrated; drop --calibrate"
                )
        return views

    def _set(self, module: torch.nn.Module, name: str, tensor: torch.Tensor) -> torch.Tensor:
        parameter = torch.nn.Parameter(tensor.to(self.device, self.dtype), requires_grad=False)
        setattr(module, name, parameter)
        return parameter


def _stop(layer: torch.nn.Module, arguments: object, output: object) -> None:
    raise _LayerDoneError(output)


def _batches(windows: Sequence[list[int]]) -> Iterator[torch.Tensor]:
    for length, alike in itertools.groupby(sorted(windows, key=len), len):
        yield from torch.tensor(list(alike)).split(max(_BATCH_TOKENS // length, 1))
