"""Quantized linear layers, of any layout and on any kernel."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn import functional
from vllm.distributed import get_tp_group
from vllm.model_executor.layers.linear import LinearBase, LinearMethodBase, UnquantizedLinearMethod

from vllm_ext_ascend import kernels
from vllm_ext_ascend.errors import InputError
from vllm_ext_ascend.files.loading import RESTORE
from vllm_ext_ascend.layers import mlp, parameters
from vllm_ext_ascend.layers.report import report
from vllm_ext_ascend.planning.holding import check_groups_are_whole
from vllm_ext_ascend.planning.options import Options
from vllm_ext_ascend.weights.conversion import converted
from vllm_ext_ascend.weights.layout import Layout, Role, StoredModule
from vllm_ext_ascend.weights.weight import QuantizedWeight

# For vLLM 0.30, whose layers do not list their `shard_ids`. An indexer's parts come last.
_PLACES = {"q": 0, "k": 1, "v": 2, "index_q": -2, "index_k": -1}


class QuantizedLinearMethod(LinearMethodBase):
    """A layer filled by `parts`: one module of the checkpoint, or several that vLLM fuses.

    With `desc_act`, a group's columns lie anywhere. They are sorted into their groups after the
    load, and inputs are gathered in the same order: from all ranks, if columns are split.
    """

    # vllm-ascend looks here for a scheme of its own, and takes None to mean dense weights.
    quant_method = "none of vllm-ascend's"
    # Whether its tensors arrive converted, with a copy of the columns' order in every row.
    by_rows = False

    def __init__(self, layout: Layout, parts: Sequence[StoredModule], options: Options) -> None:
        self.layout, self.parts, self.options = layout, parts, options
        self.module = parts[0]

    def create_weights(
        self,
        layer: Any,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        **extra_weight_attrs: Any,
    ) -> None:
        self.parts = [part.sharded(input_size_per_partition) for part in self.parts]
        self.module = module = self.parts[0]
        stored_rows = _stored_rows(layer)
        self._check_shapes(stored_rows, input_size)
        vision = "visual" in module.name or "vision" in module.name
        fix = "--mm-encoder-tp-mode data" if vision else "a smaller --tensor-parallel-size"
        check_groups_are_whole(module, input_size_per_partition, fix)
        self._dtype, self.sizes = params_dtype, output_partition_sizes
        self._columns, self._ranks = (
            input_size_per_partition,
            input_size // input_size_per_partition,
        )
        if module.reordered and self._ranks not in (1, get_tp_group().world_size):
            raise InputError(f"{module} has desc_act, so it needs plain tensor parallelism")
        starts = list(itertools.accumulate((part.rows for part in self.parts), initial=0))
        self._part_of_shard = [
            self.parts[sum(first >= start for start in starts[1:])]
            for first in itertools.accumulate(stored_rows[:-1], initial=0)
        ]
        shape = sum(self.sizes), input_size if module.reordered else self._columns
        for leaf, parameter in parameters.add_parameters(layer, module, shape, load).items():
            if module.leaves[leaf] is Role.ORDER:
                parameter.data = torch.arange(input_size).int().repeat(len(self.sizes), 1)
            elif _has_rows(module, leaf):
                # Some models' loaders rearrange the rows of a tensor as it is stored.
                parameter.output_dim = 0 if self.by_rows else self.layout.output_dim

    def _check_shapes(self, sizes: list[int], columns: int) -> None:
        """vLLM's loaders cut their share out of a tensor, and would not notice a larger one."""
        groups = [[part] for part in self.parts]
        if len(sizes) != len(self.parts):
            groups, sizes = [list(self.parts)], [sum(sizes)]
        for group, rows in zip(groups, sizes, strict=True):
            if sum(p.rows for p in group) != rows or any(p.columns != columns for p in group):
                found = " and ".join(f"{p} holds {p.rows} × {p.columns}" for p in group)
                raise InputError(
                    f"{found} weights, but the model needs {rows} × {columns}; {RESTORE}"
                )

    def load(self, layer: Any, param: Any, tensor: torch.Tensor, shard: Any) -> None:
        shards = shard_indices(layer, shard)
        module = self._part_of_shard[shards[0]]
        role = module.leaves[param.leaf]
        if not self.by_rows:
            tensor = self.layout.convert(module, param.leaf, tensor)
        if role is Role.ORDER:
            for index in shards:
                param.data[index].copy_(tensor[0] if self.by_rows else tensor)
        elif role is not Role.NONE:
            split = parameters.is_split_by_columns(module, param.leaf) and not module.reordered
            view = parameters.destination(
                param, tensor, output_dim=0, input_dim=1 if split else None
            )
            layer.weight_loader(*view, *(() if shard is None else (shard,)))

    def process_weights_after_loading(self, layer: Any) -> None:
        self._clear_padding(layer)
        module, loaded = self.module, self._loaded_weights(layer)
        weights = [self._held(weight) for weight in loaded]
        if self._order is None:
            mlp.saw(layer, weights[0], loaded[0])
        if weights[0].codes is not loaded[0].codes:
            parameters.release(layer, module)
        del loaded
        self._prepare(layer, weights, str(module.scheme))

    def _clear_padding(self, layer: Any) -> None:
        if rows := padding_rows(layer):
            for leaf, role in self.module.leaves.items():
                if role in (*parameters.FIELDS, Role.FACTOR):
                    getattr(layer, leaf).data[-rows:] = 0

    def _held(self, weight: QuantizedWeight) -> QuantizedWeight:
        scheme = self.options.linear(weight.scheme, weight.rows, weight.columns, self._dtype)
        return converted(weight, scheme, self._dtype)

    def _prepare(self, layer: Any, weights: list[QuantizedWeight], stored: str) -> None:
        self._steps: list[tuple[kernels.Kernel, slice]] = []
        operands: list[torch.Tensor] = []
        for weight in weights:
            matmul = kernels.Matmul.of(weight, self._dtype)
            kernel, first = kernels.select(matmul, weight.codes.device), len(operands)
            operands += kernel.prepare(weight)
            self._steps.append((kernel, slice(first, len(operands))))
        name = getattr(layer, "prefix", self.module.name)
        self._names = parameters.keep_operands(layer, self.module, operands)
        if isinstance(layer, LinearBase):
            self._names[0] = parameters.withhold(layer, self._names[0], name)
        report(name, stored, kernel, operands, sum(self.sizes) * self._columns)
        self._selected = kernel

    def replace_kernel(self, own: Callable[[kernels.Kernel], kernels.Kernel]) -> None:
        """The new kernel reads the same operands."""
        self._steps = [(own(self._selected), self._steps[0][1])]

    def _loaded_weights(self, layer: Any) -> list[QuantizedWeight]:
        """Return the whole weight, or its projections if they order their columns differently."""
        weight, module = parameters.loaded_weight(layer, self.module), self.module
        self._order = None
        if not module.reordered:
            return [weight]
        order = getattr(layer, module.leaf(Role.ORDER))
        start = get_tp_group().rank_in_group * self._columns if self._ranks > 1 else 0
        mine = order.data[:, start : start + self._columns]
        groups = slice(*map(module.scheme.groups, (start, start + self._columns)))
        sizes = [sum(self.sizes)] if torch.equal(mine, mine[:1].expand_as(mine)) else self.sizes
        order.data = mine[: len(sizes)].clone()
        in_place = torch.arange(weight.columns, dtype=mine.dtype, device=mine.device)[None]
        if not torch.equal(order.data, in_place) or self._ranks > 1:
            self._order = module.leaf(Role.ORDER)
        rows = itertools.pairwise(itertools.accumulate(sizes, initial=0))
        return [
            weight[first:end].with_columns(columns, groups)
            for (first, end), columns in zip(rows, order.data, strict=True)
        ]

    def apply(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        operands = [getattr(layer, name) for name in self._names]
        if self._order is None:
            return kernels.matmul(self._steps[0][0], x, operands, bias)
        x, orders = (
            get_tp_group().all_gather(x) if self._ranks > 1 else x,
            getattr(layer, self._order),
        )
        outs = [
            kernels.matmul(kernel, x.index_select(-1, orders[index]), operands[own])
            for index, (kernel, own) in enumerate(self._steps)
        ]
        out = outs[0] if len(outs) == 1 else torch.cat(outs, dim=-1)
        return out if bias is None else out + bias


class ExpandedLinearMethod(QuantizedLinearMethod, UnquantizedLinearMethod):
    """For `kv_b_proj`: latent attention folds it into its own dense matrices on every device."""

    def process_weights_after_loading(self, layer: Any) -> None:
        (weight,) = self._loaded_weights(layer)
        dense = weight.dequantize().to(self._dtype)
        if self._order:
            dense = dense.index_select(1, getattr(layer, self._order)[0].float().argsort())
        parameters.keep_operands(layer, self.module, [])
        layer.weight = torch.nn.Parameter(dense, requires_grad=False)

    def apply(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        return functional.linear(x, layer.weight, bias)


def load(layer: Any, param: Any, loaded_weight: torch.Tensor, loaded_shard_id: Any = None) -> None:
    layer.quant_method.load(layer, param, loaded_weight, loaded_shard_id)


def shard_indices(layer: Any, shard: Any) -> Sequence[int]:
    """Return the projections that a loader's shard id names. None is all of them."""
    places = range(len(layer.quant_method.sizes))
    if shard is None:
        return places[: len(places) - bool(padding_rows(layer))]
    known = _PLACES | {name: place for place, name in enumerate(getattr(layer, "shard_ids", ()))}
    named: Any = shard if isinstance(shard, tuple) else (shard,)
    return [places[known[name] if isinstance(name, str) else name] for name in named]


def padding_rows(layer: Any) -> int:
    """Return how many rows vLLM appends on each rank, as a last projection that is all zeros."""
    return getattr(layer, "padding_size", 0) if isinstance(layer, LinearBase) else 0


def _has_rows(module: StoredModule, leaf: str) -> bool:
    role = module.leaves[leaf]
    if role is Role.SCALES:
        return module.block_rows < module.rows
    return role in (Role.CODES, Role.ZEROS) or leaf in ("qzeros", "weight_zero_point")


def _stored_rows(layer: Any) -> list[int]:
    """Return the rows of each projection in the checkpoint, where no KV head is repeated."""
    sizes = getattr(layer, "output_sizes", [layer.output_size])
    sizes = sizes[: len(sizes) - bool(padding_rows(layer))]
    repeats = getattr(layer, "num_kv_head_replicas", 1)
    copies = [1, *[repeats] * (len(sizes) - 1)]
    if hasattr(layer, "total_num_index_heads"):  # An indexer's queries, and its one head of keys.
        repeats = layer.num_index_heads * layer.tp_size // layer.total_num_index_heads
        copies[-2:] = repeats, layer.tp_size
    return [size // count for size, count in zip(sizes, copies, strict=True)]
