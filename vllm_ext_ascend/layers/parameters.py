"""Parameters for compressed tensors, sharded by their layer's own loader."""

from types import MethodType
from typing import Any

import torch
from torch import nn
from vllm.model_executor.utils import set_weight_attrs


def add_parameter(
    layer: nn.Module, name: str, shape: tuple[int, int], dtype: torch.dtype, split_columns: bool
) -> None:
    parameter = nn.Parameter(torch.empty(shape, dtype=dtype), requires_grad=False)
    # A bound method, because vLLM's reload records cut only that kind of reference to a layer.
    attributes = {"output_dim": 0, "weight_loader": MethodType(_load, layer)}
    set_weight_attrs(parameter, attributes | ({"input_dim": 1} if split_columns else {}))
    layer.register_parameter(name, parameter)


def _load(
    layer: Any, param: nn.Parameter, loaded_weight: torch.Tensor, *args: Any, **kwargs: Any
) -> None:
    if loaded_weight.dtype == torch.float8_e4m3fn:
        loaded_weight = loaded_weight.view(torch.uint8)
    elif loaded_weight.ndim == 0:
        # One scale a row lets fused projections keep their own. The layer takes the rows it needs.
        loaded_weight = loaded_weight.expand(layer.output_size, 1)
    if param.dtype != loaded_weight.dtype:
        raise TypeError(f"the layer holds {param.dtype}, but the tensor is {loaded_weight.dtype}")
    if param.dtype == torch.bfloat16:
        # A table's loader zeroes its padding, and the Ascend 310P cannot fill a BF16 tensor.
        attributes, loaded_weight = vars(param), loaded_weight.view(torch.float16)
        param = nn.Parameter(param.data.view(torch.float16), requires_grad=False)
        vars(param).update(attributes)
    layer.weight_loader(param, loaded_weight, *args, **kwargs)
