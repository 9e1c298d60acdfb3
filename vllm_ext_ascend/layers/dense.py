"""Layers that the checkpoint stores dense, rounded as each tensor arrives.

vLLM's own loader cuts a rank's share out into a buffer beside the tensor, which is on the host
unless the loader reads to the device. So the device never holds the 16-bit model.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from vllm_ext_ascend.constants import METHOD
from vllm_ext_ascend.errors import InputError
from vllm_ext_ascend.files.loading import RESTORE
from vllm_ext_ascend.layers import linear, mlp, parameters
from vllm_ext_ascend.planning.options import Options
from vllm_ext_ascend.weights.conversion import convert_into, scale_dtype
from vllm_ext_ascend.weights.layout import Role, StoredModule
from vllm_ext_ascend.weights.scheme import Scheme
from vllm_ext_ascend.weights.weight import QuantizedWeight

STORED = "dense"
SCALE = "int8_scale"  # No checkpoint has such a tensor.
_LEAVES = {"weight": Role.CODES, SCALE: Role.SCALES}


def add_parameters(
    layer: nn.Module,
    name: str,
    scheme: Scheme,
    shape: Sequence[int],
    dtype: torch.dtype,
    loader: Callable[..., Any],
    prefix: str = "",
) -> StoredModule:
    """Return the module as if the checkpoint had stored it in `scheme`."""
    held = next(k for k, v in parameters.SCALE_DTYPES.items() if v == scale_dtype(scheme, dtype))
    module = StoredModule(name, scheme, shape[-2], shape[-1], held, False, _LEAVES)
    added = parameters.add_parameters(layer, module, shape, loader, prefix)
    added["weight"].output_dim, added["weight"].input_dim = 0, 1
    added[SCALE].data.fill_(math.nan)  # Until its row has loaded.
    return module


def round_into(
    target: QuantizedWeight, rows: slice, tensor: torch.Tensor, cut: Callable[[torch.Tensor], Any]
) -> torch.Tensor | None:
    """`cut` writes this rank's share of `tensor` to those `rows` of a matrix like `target`.

    Return that matrix, unless the weights are only being counted.
    """
    if not tensor.is_floating_point() or tensor.element_size() < 2:
        raise InputError(
            f"the checkpoint has weights of {tensor.dtype}, but config.json has no "
            f'quantization_config; pass --quantization {METHOD} if it is that, or drop "weights"'
        )
    if target.codes.is_meta:  # A reload first counts the elements that each call copies.
        for part in (target.codes[rows], target.scales[rows]):
            part.copy_(torch.empty_like(part))
        return None
    buffer = tensor.new_empty((target.rows, target.columns))
    buffer[rows] = 0  # A share may end in padding.
    cut(buffer)
    convert_into(target[rows], buffer[rows])
    return buffer


def whole(layer: nn.Module, module: StoredModule, prefix: str = "") -> QuantizedWeight:
    weight = parameters.loaded_weight(layer, module, prefix)
    if not weight.scales.isfinite().all():
        raise InputError(f"the weights of {module.name} are missing or not finite; {RESTORE}")
    return weight


class RoundedLinearMethod(linear.QuantizedLinearMethod):
    def __init__(self, name: str, options: Options) -> None:
        self.name, self.options, self.parts, self._order = name, options, [], None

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
        self._dtype, self.sizes = params_dtype, output_partition_sizes
        self._columns, self._width = input_size_per_partition, input_size
        shape = sum(self.sizes), self._columns
        scheme = self.options.linear(None, *shape, params_dtype)
        self.module = add_parameters(layer, self.name, scheme, shape, params_dtype, linear.load)

    def load(self, layer: Any, param: Any, tensor: torch.Tensor, shard: Any) -> None:
        if param.leaf == SCALE or tensor.shape[1:] != (self._width,):
            raise ValueError(f"the layer has {self._width} columns")
        shards = linear.shard_indices(layer, shard)
        starts = list(itertools.accumulate(self.sizes, initial=0))

        def cut(buffer: torch.Tensor) -> None:
            view = nn.Parameter(buffer, requires_grad=False)
            vars(view).update(output_dim=0, input_dim=1)
            layer.weight_loader(view, tensor, *(() if shard is None else (shard,)))

        rows = slice(starts[shards[0]], starts[shards[-1] + 1])
        target = parameters.loaded_weight(layer, self.module)
        if (share := round_into(target, rows, tensor, cut)) is not None:
            mlp.saw(layer, target[rows], share[rows], rows.start)

    def process_weights_after_loading(self, layer: Any) -> None:
        self._clear_padding(layer)
        self._prepare(layer, [whole(layer, self.module)], STORED)
