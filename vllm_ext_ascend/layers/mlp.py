"""Watch a gated MLP as it loads, to keep the columns of its second matrix that massive inputs meet.

Its matrices arrive in any order, and the second is converted at once. So its source is held until
the first's rows have said which columns those are.
"""

import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from vllm.model_executor.layers.linear import LinearBase, QKVParallelLinear, RowParallelLinear

from vllm_ext_ascend.kernels import Kernel
from vllm_ext_ascend.kernels.selection import SELECTED
from vllm_ext_ascend.kernels.split import Split
from vllm_ext_ascend.weights.conversion import dense_columns, row_norms
from vllm_ext_ascend.weights.massive import THRESHOLD, loudest_channels, peak_gain
from vllm_ext_ascend.weights.weight import QuantizedWeight

_ATTRIBUTE = "ext_ascend_mlp"


class Mlp:
    """`peak_gain` is that of this rank's channels."""

    def __init__(self, name: str, firsts: list[Any], second: Any) -> None:
        self.name, self.second, self.peak_gain = name, second, 0.0
        self._starts, total = {}, 0
        for layer in firsts:
            self._starts[id(layer)], total = total, total + sum(layer.output_partition_sizes)
        self._norms = torch.zeros(total, dtype=torch.float32, device="cpu")
        self._fresh = torch.zeros(total, dtype=torch.bool, device="cpu")
        self._source: QuantizedWeight | torch.Tensor | None = None
        self._kept: tuple[Any, Any] = None, None
        self._split: Split | None = None

    def saw(self, layer: Any, weight: QuantizedWeight, source: Any, row: int) -> None:
        if layer is not self.second:
            start = self._starts[id(layer)] + row
            rows = slice(start, start + weight.rows)
            self._norms[rows], self._fresh[rows] = row_norms(weight), True
        elif weight.scheme.signs:
            self._source = source
        if self._fresh.all():
            self.settle()

    def settle(self) -> None:
        if self._source is not None:
            self.peak_gain, self._kept = peak_gain(self._norms), (None, None)
            if self.peak_gain > THRESHOLD:
                channels = loudest_channels(self._norms)
                self._kept = channels, dense_columns(self._source, channels)
            self._source = None
            self._fresh.fill_(False)

    def kernel(self, plain: Kernel) -> Kernel:
        """Return the second layer's own, by a key under which a compiled graph finds the latest."""
        if self._split:
            self._split.rewrite(*self._kept)
        elif self._kept[0] is not None:
            self._split = Split(plain, *self._kept)
        kernel = self._split or copy.copy(plain)
        kernel.key = f"{plain.key}, for {self.name}"
        SELECTED[kernel.key] = kernel
        return kernel


def watch(model: nn.Module) -> None:
    """An MLP goes by its shapes, since each family names its layers in its own way."""
    for path, parent in model.named_modules():
        layers = {name: x for name, x in parent.named_children() if isinstance(x, LinearBase)}
        for name, second in layers.items():
            firsts = [first for first in layers.values() if _feeds(first, second)]
            if sum(first.output_size for first in firsts) == 2 * second.input_size:
                mlp = Mlp(f"{path}.{name}", firsts, second)
                for layer in (*firsts, second):
                    setattr(layer, _ATTRIBUTE, mlp)


def _feeds(first: Any, second: Any) -> bool:
    if first is second or isinstance(first, QKVParallelLinear | RowParallelLinear):
        return False
    columns = getattr(second, "input_size_per_partition", second.input_size)
    whole = sum(first.output_partition_sizes) in (columns, 2 * columns)
    return whole and first.input_size == second.output_size


def saw(layer: Any, weight: QuantizedWeight, source: Any, row: int = 0) -> None:
    """A layer's rows from `row` on are now `weight`, which was made from `source`."""
    if mlp := getattr(layer, _ATTRIBUTE, None):
        mlp.saw(layer, weight, source, row)


def watched(model: nn.Module) -> Iterator[Mlp]:
    for layer in model.modules():
        if (mlp := vars(layer).get(_ATTRIBUTE)) and mlp.second is layer:
            yield mlp
