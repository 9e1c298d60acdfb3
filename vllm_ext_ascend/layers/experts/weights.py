"""Load one layer of experts, in any layout, as two stacked `QuantizedWeight`s."""

from collections.abc import Mapping
from typing import Any

import torch

from vllm_ext_ascend import kernels
from vllm_ext_ascend.errors import InputError
from vllm_ext_ascend.files.loading import RESTORE
from vllm_ext_ascend.layers import parameters
from vllm_ext_ascend.layers.options import Options
from vllm_ext_ascend.layers.report import report
from vllm_ext_ascend.weights.layout import REQUANTIZE, Layout, Role, StoredModule
from vllm_ext_ascend.weights.weight import QuantizedWeight

# vLLM's names for the gate and up projections together, and for the down projection.
UP, DOWN = "w13_", "w2_"


class ExpertWeights:
    """`projections` are the first expert's modules, which all the others match."""

    def __init__(
        self, layout: Layout, projections: Mapping[str, StoredModule], options: Options, down: str
    ) -> None:
        self.layout, self.options = layout, options
        self._downs = [m for name, m in projections.items() if name in (down, "down_proj", "w2")]
        self._ups = [module for module in projections.values() if module not in self._downs]
        first = next(iter(projections.values()))
        self.name = first.name.rsplit(".", 2)[0]
        if not (self._downs and self._ups and self._ups[0].fuses_with(self._ups[-1])):
            raise InputError(
                f"the experts of {self.name} have projections that are missing, dense or not "
                f"quantized alike, unlike {first}; {REQUANTIZE}"
            )
        for module in projections.values():
            if module.reordered or (module.has_bias and not layout.pads_biases):
                fault = "desc_act" if module.reordered else "a bias"
                raise InputError(
                    f"{module} has {fault}, which no kernel for experts takes; {REQUANTIZE}"
                )
        self.modules = {UP: self._ups[0], DOWN: self._downs[0]}
        self._prepared: dict[str, tuple[kernels.Kernel, list[str]]] = {}

    def create(self, layer: Any, experts: int, hidden: int, inner: int, dtype: torch.dtype) -> None:
        """`experts` and `inner` are this rank's share."""
        moe, self._dtype = layer.moe_config, dtype
        whole, gates = inner * moe.moe_parallel_config.tp_size, 1 + moe.is_act_and_mul
        for modules, shape in (
            (self._ups, (gates * whole, hidden)),
            (self._downs, (hidden, whole)),
        ):
            if (found := (sum(m.rows for m in modules), modules[0].columns)) != shape:
                names = " and ".join(map(str, modules))
                raise InputError(f"{names} hold {found} weights, not {shape}; {RESTORE}")
        fix = "--enable-expert-parallel or a smaller --tensor-parallel-size"
        parameters.check_groups_are_whole(self.modules[DOWN], inner, fix)
        shapes = {UP: (experts, gates * inner, hidden), DOWN: (experts, hidden, inner)}
        for prefix, stacked in shapes.items():
            parameters.add_parameters(layer, self.modules[prefix], stacked, _load, prefix)

    def load(self, layer: Any, param: Any, tensor: torch.Tensor, shard: str, expert: int) -> bool:
        if layer._map_global_expert_id_to_local_expert_id(expert) < 0:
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
        return parameters.loaded_weight(layer, self.modules[prefix], prefix)

    def prepare(self, layer: Any) -> None:
        """Hand both weights to this plugin's kernels."""
        for prefix, module in self.modules.items():
            stacked = self.loaded(layer, prefix)
            matmul = kernels.Matmul.of(stacked, self._dtype, self.options.activations(module))
            kernel = kernels.select(matmul, stacked.codes.device, experts=True)
            operands = kernel.prepare_experts(stacked)
            names = parameters.keep_operands(layer, module, operands, prefix)
            self._prepared[prefix] = kernel, names
            count = len(stacked.codes) * stacked.rows * stacked.columns
            report(f"{self.name}.{prefix[:-1]}", module.scheme, kernel, operands, count)

    def prepared(self, layer: Any, prefix: str) -> tuple[Any, list[torch.Tensor]]:
        """Return a weight's kernel and its operands."""
        kernel, names = self._prepared[prefix]
        return kernel, [getattr(layer, name) for name in names]


def _load(
    layer: Any,
    param: Any,
    loaded_weight: torch.Tensor,
    weight_name: str,
    shard_id: str,
    expert_id: int,
    return_success: bool = False,
) -> bool | None:
    held = layer.quant_method.weights.load(layer, param, loaded_weight, shard_id, expert_id)
    return held if return_success else None
