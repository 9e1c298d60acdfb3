"""Load one layer of experts, in any layout, as two stacked `QuantizedWeight`s."""

from collections.abc import Mapping
from types import MethodType
from typing import Any

import torch

from vllm_ext_ascend import kernels
from vllm_ext_ascend.errors import InputError
from vllm_ext_ascend.files.loading import RESTORE
from vllm_ext_ascend.layers import dense, parameters
from vllm_ext_ascend.layers.report import report
from vllm_ext_ascend.planning.holding import check_groups_are_whole
from vllm_ext_ascend.planning.options import Options
from vllm_ext_ascend.weights.conversion import converted
from vllm_ext_ascend.weights.layout import REQUANTIZE, Layout, Role, StoredModule
from vllm_ext_ascend.weights.scheme import Scheme
from vllm_ext_ascend.weights.weight import QuantizedWeight

# vLLM's names for the gate and up projections together, and for the down projection.
UP, DOWN = "w13_", "w2_"
# gpt-oss's loader has shards of its own. In the first, gate and up rows alternate.
_ALTERNATING, _OAI_DOWN = "gpt_oss_w13", "gpt_oss_w2"


class ExpertWeights:
    """`projections` are the first expert's modules, which all the others match."""

    def __init__(
        self, layout: Layout, projections: Mapping[str, StoredModule], options: Options, down: str
    ) -> None:
        self.layout, self.options, self.projections = layout, options, projections
        self._downs = [m for name, m in projections.items() if name in (down, "down_proj", "w2")]
        self._ups = [module for module in projections.values() if module not in self._downs]
        first = next(iter(projections.values()))
        self.name = first.name.rsplit(".", 2)[0]
        if not (self._downs and self._ups and self._ups[0].fuses_with(self._ups[-1])):
            raise InputError(
                f"the experts of {self.name} have projections that are missing, dense or not "
                f"quantized alike, unlike {first}; {REQUANTIZE}"
            )
        if reordered := next((m for m in projections.values() if m.reordered), None):
            raise InputError(
                f"{reordered} has desc_act, which no kernel for experts takes; {REQUANTIZE}"
            )
        self.modules = {UP: self._ups[0], DOWN: self._downs[0]}
        self._prepared: dict[str, tuple[kernels.Kernel, list[str]]] = {}

    def create(self, layer: Any, experts: int, hidden: int, inner: int, dtype: torch.dtype) -> None:
        """`experts` and `inner` are this rank's share."""
        moe, self._dtype = layer.moe_config, dtype
        for module in self.projections.values():
            if module.has_bias and not (moe.has_bias or self.layout.pads_biases):
                raise InputError(f"{module.name}.bias is surplus; {RESTORE}")
        whole, gates = inner * moe.moe_parallel_config.tp_size, 1 + moe.is_act_and_mul
        for modules, shape in (
            (self._ups, (gates * whole, hidden)),
            (self._downs, (hidden, whole)),
        ):
            if (found := (sum(m.rows for m in modules), modules[0].columns)) != shape:
                names = " and ".join(map(str, modules))
                raise InputError(f"{names} hold {found} weights, not {shape}; {RESTORE}")
        fix = "--enable-expert-parallel or a smaller --tensor-parallel-size"
        self.modules[DOWN] = self.modules[DOWN].sharded(inner)
        check_groups_are_whole(self.modules[DOWN], inner, fix)
        for prefix, stacked in _shapes(layer.moe_config, experts, hidden, inner).items():
            parameters.add_parameters(layer, self.modules[prefix], stacked, _load, prefix)

    def load(self, layer: Any, param: Any, tensor: torch.Tensor, shard: str, expert: int) -> bool:
        if local_index(layer, expert) < 0:
            return False
        module = self.modules[DOWN if shard == "w2" else UP]
        tensor = self.layout.convert(module, param.leaf, tensor)
        if module.leaves[param.leaf] is not Role.NONE:
            # vLLM's loader goes by a name: it splits a weight's columns, and not a row's scale.
            name = "weight" if parameters.is_split_by_columns(module, param.leaf) else "scale"
            view = parameters.destination(param, tensor, quant_method="channel")
            layer.weight_loader(*view, name, shard, expert)
        return True

    def loaded(self, layer: Any, prefix: str) -> QuantizedWeight:
        """Return a weight in the scheme in which it is held."""
        module = self.modules[prefix]
        stored = parameters.loaded_weight(layer, module, prefix)
        scheme = self._held(prefix, stored.scheme, stored.rows, stored.columns, self._dtype)
        held = converted(stored, scheme, self._dtype)
        if held.codes is not stored.codes:
            parameters.release(layer, module, prefix)
        return held

    def matmul(self, prefix: str, moe: Any) -> kernels.Matmul:
        """Return how a weight will be held, by a layer of this config."""
        stored = self.modules[prefix].scheme if self.projections else None
        shape = _shapes(moe, 1, moe.hidden_dim, moe.intermediate_size_per_partition)[prefix][1:]
        scheme = self._held(prefix, stored, *shape, moe.in_dtype)
        return kernels.Matmul(scheme, *shape, moe.in_dtype, moe.in_dtype)

    def _held(
        self, prefix: str, stored: Scheme | None, rows: int, columns: int, dtype: torch.dtype
    ) -> Scheme:
        return self.options.experts(stored, rows, columns, dtype, second=prefix == DOWN)

    def stored(self, prefix: str) -> str:
        return str(self.modules[prefix].scheme)

    def prepare(self, layer: Any) -> None:
        """Hand both weights to this plugin's kernels."""
        for prefix, module in self.modules.items():
            stacked = self.loaded(layer, prefix)
            matmul = kernels.Matmul.of(stacked, self._dtype)
            kernel = kernels.select(matmul, stacked.codes.device, experts=True)
            operands = kernel.prepare_experts(stacked)
            names = parameters.keep_operands(layer, module, operands, prefix)
            self._prepared[prefix] = kernel, names
            count = len(stacked.codes) * stacked.rows * stacked.columns
            report(f"{self.name}.{prefix[:-1]}", self.stored(prefix), kernel, operands, count)

    def prepared(self, layer: Any, prefix: str) -> tuple[Any, list[torch.Tensor]]:
        """Return a weight's kernel and its operands."""
        kernel, names = self._prepared[prefix]
        return kernel, [getattr(layer, name) for name in names]


class RoundedExpertWeights(ExpertWeights):
    """Experts that the checkpoint stores dense."""

    def __init__(self, name: str, options: Options) -> None:
        self.name, self.options, self.modules, self._prepared = name, options, {}, {}
        self.projections = {}

    def create(self, layer: Any, experts: int, hidden: int, inner: int, dtype: torch.dtype) -> None:
        self._dtype = dtype
        for prefix, shape in _shapes(layer.moe_config, experts, hidden, inner).items():
            scheme = self._held(prefix, None, *shape[1:], dtype)
            self.modules[prefix] = dense.add_parameters(
                layer, self.name, scheme, shape, dtype, _load, prefix
            )

    def load(self, layer: Any, param: Any, tensor: torch.Tensor, shard: str, expert: int) -> bool:
        if tensor.ndim == 3:
            held = [self.load(layer, param, one, shard, index) for index, one in enumerate(tensor)]
            return any(held)
        if (local := local_index(layer, expert)) < 0:
            return False
        prefix = DOWN if shard == "w2" else UP
        stacked = parameters.loaded_weight(layer, self.modules[prefix], prefix)
        halves = shard != "w2" and layer.moe_config.is_act_and_mul
        count = stacked.rows // (1 + halves)
        first = count * (halves and shard == "w3")

        def cut(buffer: torch.Tensor) -> None:
            view = torch.nn.Parameter(buffer.expand(len(stacked.codes), -1, -1), False)
            layer.weight_loader(view, tensor, "weight", shard, expert)

        dense.round_into(stacked[local], slice(first, first + count), tensor, cut)
        return True

    def loaded(self, layer: Any, prefix: str) -> QuantizedWeight:
        return dense.whole(layer, self.modules[prefix], prefix)

    def stored(self, prefix: str) -> str:
        return dense.STORED


def local_index(layer: Any, expert: int) -> int:
    """It is negative for another rank's expert."""
    return layer._map_global_expert_id_to_local_expert_id(expert)


def _shapes(moe: Any, experts: int, hidden: int, inner: int) -> dict[str, tuple[int, int, int]]:
    gates = 1 + moe.is_act_and_mul
    return {UP: (experts, gates * inner, hidden), DOWN: (experts, hidden, inner)}


def add_biases(layer: Any, experts: int, hidden: int, inner: int, dtype: torch.dtype) -> None:
    for prefix, shape in _shapes(layer.moe_config, experts, hidden, inner).items():
        bias = torch.nn.Parameter(torch.empty(shape[:2], dtype=dtype), requires_grad=False)
        vars(bias).update(leaf="bias", weight_loader=MethodType(_load, layer))
        layer.register_parameter(f"{prefix}bias", bias)


def _load_bias(layer: Any, param: Any, tensor: torch.Tensor, shard: str, expert: int) -> bool:
    if (local := local_index(layer, expert)) < 0:
        return False
    moe, target = layer.moe_config, param.data[local]
    ranks, rank = moe.moe_parallel_config.tp_size, moe.moe_parallel_config.tp_rank
    if shard == "w2":  # The ranks' results are summed, so the first alone adds it.
        target.copy_(tensor * (rank == 0))
    else:
        target.chunk(1 + moe.is_act_and_mul)[shard == "w3"].copy_(tensor.chunk(ranks)[rank])
    return True


def _load(
    layer: Any,
    param: Any,
    loaded_weight: torch.Tensor,
    weight_name: str,
    shard_id: str,
    expert_id: int,
    return_success: bool = False,
) -> bool | None:
    weights = layer.quant_method.weights
    load = _load_bias if param.leaf == "bias" else weights.load
    if shard_id in (_ALTERNATING, _OAI_DOWN) and param.leaf != "bias" and not weights.projections:
        loaded_weight = loaded_weight.T  # Its dense matrices have the inputs first.
    shards = {"w2" if shard_id == _OAI_DOWN else shard_id: loaded_weight}
    if shard_id == _ALTERNATING:
        shards = {"w1": loaded_weight[0::2], "w3": loaded_weight[1::2]}
    held = [load(layer, param, tensor, shard, expert_id) for shard, tensor in shards.items()]
    return any(held) if return_success else None
