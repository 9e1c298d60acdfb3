"""What a model finds if it reads a quantized layer's `weight` instead of calling the layer.

The codes mean nothing without their scales, their layout and their rotation. So they are held under
another name, and `weight` is empty. Code that moves or counts all parameters is none the wiser, and
code that computes with this one stops, at the latest in the engine's first pass.
"""

from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from vllm_ext_ascend.errors import InputError


class Withheld(nn.Parameter):
    layer_name = "a quantized layer"

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is torch.equal:  # A drafter asks, and then keeps the table that it has loaded.
            return False
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        name = next((x.layer_name for x in tensors if isinstance(x, cls)), cls.layer_name)
        with torch._C.DisableTorchFunctionSubclass():
            if any(tensor.numel() for tensor in tensors):
                raise _read_raw(name)
            try:
                result = function(*args, **kwargs or {})
            except (RuntimeError, IndexError) as error:
                raise _read_raw(name) from error
            return withheld(result, name) if type(result) is torch.Tensor else result


def withheld(empty: torch.Tensor, name: str) -> Withheld:
    parameter = torch.Tensor._make_subclass(Withheld, empty, False)
    parameter.layer_name = name
    return parameter


def _read_raw(name: str) -> InputError:
    return InputError(
        f"the model reads the weight of {name} past the layer's method, so it cannot be quantized; "
        'use a checkpoint that leaves this layer dense, with no "weights" setting'
    )
