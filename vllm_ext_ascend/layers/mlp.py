"""Watch a gated MLP as it loads, to keep the weights of its loudest channels in 16 bits.

Its matrices arrive in any order, and each is converted at once. So their sources are held until
the rows of the gate and the up projection have said which channels those are.
"""

import copy
import functools
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from vllm.model_executor.layers.linear import LinearBase, QKVParallelLinear, RowParallelLinear

from vllm_ext_ascend.kernels import Kernel
from vllm_ext_ascend.kernels.selection import SELECTED
from vllm_ext_ascend.kernels.split import Kept, Split
from vllm_ext_ascend.weights.conversion import dense_columns, dense_rows, row_norms
from vllm_ext_ascend.weights.massive import THRESHOLD, loudest_channels, peak_gain
from vllm_ext_ascend.weights.weight import QuantizedWeight

_ATTRIBUTE = "ext_ascend_mlp"


_Source = QuantizedWeight | torch.Tensor


class Mlp:
    """`peak_gain` is that of this rank's channels."""

    def __init__(self, name: str, firsts: list[Any], second: Any) -> None:
        self.name, self.layers, self.peak_gain = name, [*firsts, second], 0.0
        sizes = (sum(layer.output_partition_sizes) for layer in firsts)
        self._starts = [*itertools.accumulate(sizes, initial=0)]
        self._norms = torch.zeros(self._starts[-1], dtype=torch.float32, device="cpu")
        self._fresh = torch.zeros_like(self._norms, dtype=torch.bool)
        # By a layer's place in `layers`. Each source comes with the first row that it fills.
        self._sources: dict[int, dict[int, _Source]] = {}
        self._kept: dict[int, Kept | None] = {}
        self._splits: dict[int, Split] = {}

    def saw(self, layer: Any, weight: QuantizedWeight, source: _Source, row: int) -> None:
        if not all(hasattr(each.quant_method, "replace_kernel") for each in self.layers):
            return
        place = self.layers.index(layer)
        if weight.scheme.signs:
            self._sources.setdefault(place, {})[row] = source
        if layer is not self.layers[-1]:
            rows = slice(start := self._starts[place] + row, start + weight.rows)
            self._norms[rows], self._fresh[rows] = row_norms(weight), True
        if self._fresh.all():
            self._keep()

    def _keep(self) -> None:
        if self._sources:
            self.peak_gain = peak_gain(self._norms)
        while self._sources:
            place, sources = self._sources.popitem()
            self._kept[place] = self._cut(place, sources) if self.peak_gain > THRESHOLD else None

    def _cut(self, place: int, sources: dict[int, _Source]) -> Kept:
        channels = loudest_channels(self._norms)
        if place == len(self.layers) - 1:
            return Kept(1, channels, dense_columns(sources[0], channels))
        rows = torch.cat([channels, channels + len(self._norms) // 2]).sort().values
        start, end = self._starts[place : place + 2]
        rows = rows[(rows >= start) & (rows < end)] - start
        spans = itertools.pairwise([*sorted(sources), end - start])
        parts = [dense_rows(sources[a], rows[(rows >= a) & (rows < b)] - a) for a, b in spans]
        return Kept(0, rows, torch.cat(parts))

    def finish(self) -> None:
        """Give each layer its own kernel, once a load or a reload has ended."""
        self._keep()
        self._fresh.fill_(False)
        for place in self._kept:
            self.layers[place].quant_method.replace_kernel(functools.partial(self._kernel, place))

    def _kernel(self, place: int, plain: Kernel) -> Kernel:
        """Its key is the layer's own, under which a compiled graph finds the latest."""
        if place in self._splits:
            self._splits[place].rewrite(self._kept[place])
        elif kept := self._kept[place]:
            self._splits[place] = Split(plain, kept)
        kernel = self._splits.get(place) or copy.copy(plain)
        kernel.key = f"{plain.key}, matrix {place} of {self.name}"
        SELECTED[kernel.key] = kernel
        return kernel


def watch(model: nn.Module) -> None:
    """An MLP goes by its shapes, since each family names its layers in its own way."""
    for path, parent in model.named_modules():
        layers = [layer for layer in parent.children() if isinstance(layer, LinearBase)]
        for second in layers:
            firsts = [first for first in layers if _feeds(first, second)]
            if sum(first.output_size for first in firsts) == 2 * second.input_size:
                mlp = Mlp(path, firsts, second)
                for layer in (*firsts, second):
                    setattr(layer, _ATTRIBUTE, mlp)


def _feeds(first: Any, second: Any) -> bool:
    if first is second or isinstance(first, QKVParallelLinear | RowParallelLinear):
        return False
    columns = getattr(second, "input_size_per_partition", second.input_size)
    whole = sum(first.output_partition_sizes) in (columns, 2 * columns)
    return whole and first.input_size == second.output_size


def saw(layer: Any, weight: QuantizedWeight, source: _Source, row: int = 0) -> None:
    """A layer's rows from `row` on are now `weight`, which was made from `source`."""
    if mlp := getattr(layer, _ATTRIBUTE, None):
        mlp.saw(layer, weight, source, row)


def watched(model: nn.Module) -> Iterator[Mlp]:
    for layer in model.modules():
        if (mlp := vars(layer).get(_ATTRIBUTE)) and mlp.layers[-1] is layer:
            yield mlp
