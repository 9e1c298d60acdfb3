"""FP8 and int4 linear layers."""

from collections.abc import Sequence
from typing import Any

import torch
from vllm.model_executor.layers.linear import LinearMethodBase
from vllm.model_executor.utils import replace_parameter

from vllm_ext_ascend import ops
from vllm_ext_ascend.constants import GROUP_SIZE
from vllm_ext_ascend.errors import InputError
from vllm_ext_ascend.layers.parameters import add_parameter
from vllm_ext_ascend.logs import logger
from vllm_ext_ascend.ops import int8
from vllm_ext_ascend.ops.formats import Form
from vllm_ext_ascend.ops.routes import PORTABLE
from vllm_ext_ascend.weights.fp8_int4 import Kind, Module


class Fp8Int4LinearMethod(LinearMethodBase):
    """A layer filled by `parts`: one module of the checkpoint, or several that vLLM fuses."""

    def __init__(self, parts: Sequence[Module], as_int8: Sequence[Form] = ()) -> None:
        self.parts = parts
        self.int4 = parts[0].kind is Kind.INT4
        self._as_int8 = (Form.INT4 if self.int4 else Form.FP8) in as_int8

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
        rows, columns = sum(output_partition_sizes), input_size_per_partition
        self._check_shapes(_stored_rows(layer), input_size)
        if self.int4 and columns % GROUP_SIZE:
            name = self.parts[0].name
            vision = "visual" in name or "vision" in name
            fix = "--mm-encoder-tp-mode data" if vision else "a smaller --tensor-parallel-size"
            raise InputError(
                f"{name}.weight would have {columns} columns on each rank, which splits an int4 "
                f"group of {GROUP_SIZE}; pass {fix}"
            )
        width, scales = (columns // 2, columns // GROUP_SIZE) if self.int4 else (columns, 1)
        add_parameter(layer, "weight", (rows, width), torch.uint8, split_columns=True)
        add_parameter(layer, "weight_scale", (rows, scales), torch.bfloat16, self.int4)
        self._sizes, self._dtype = (rows, columns), params_dtype
        if self._as_int8:
            routes = ops.backend_for(layer.weight.device).routes
            if not any(r.form is Form.INT8 and params_dtype in r.dtypes for r in routes):
                raise InputError(
                    f"{int8.VARIABLE} needs an Ascend A2, A3 or 950 and a 16-bit --dtype; unset it"
                )

    def _check_shapes(self, sizes: list[int], columns: int) -> None:
        """vLLM's loaders cut their share out of a tensor, and would not notice a larger one."""
        groups = [[part] for part in self.parts]
        if len(sizes) != len(self.parts):
            groups, sizes = [list(self.parts)], [sum(sizes)]
        for group, rows in zip(groups, sizes, strict=True):
            if sum(p.rows for p in group) != rows or any(p.columns != columns for p in group):
                found = " and ".join(f"{p.name}.weight holds {p.rows} × {p.columns}" for p in group)
                raise InputError(
                    f"{found} weights, but the model needs {rows} × {columns}; "
                    "use the config.json that belongs to these weights"
                )

    def process_weights_after_loading(self, layer: Any) -> None:
        backend = ops.backend_for(layer.weight.device)
        backend.check(self._dtype)
        if not self._as_int8 or layer.weight.dtype == torch.int8:
            return
        if backend.route(Form.INT8, 1, *self._sizes, self._dtype) is PORTABLE[Form.INT8]:
            logger.warning("%s stays exact: no int8 route takes it", self.parts[0].name)
            return
        weight, scale = int8.to_int8(layer.weight, layer.weight_scale, self.int4, self._dtype)
        replace_parameter(layer, "weight", weight)
        replace_parameter(layer, "weight_scale", scale)

    def apply(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        return ops.linear(x, layer.weight, layer.weight_scale, bias, int4=self.int4)


def _stored_rows(layer: Any) -> list[int]:
    """Return the rows of each projection in the checkpoint, where no KV head is repeated."""
    first, *others = getattr(layer, "output_sizes", [layer.output_size])
    return [first, *(size // getattr(layer, "num_kv_head_replicas", 1) for size in others)]
