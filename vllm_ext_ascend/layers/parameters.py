"""A layer's parameters, before and after its kernel has prepared them.

While it loads, they have the checkpoint's names, so that any model's loader finds them, and the
form of a `QuantizedWeight`, so that any layer can shard them.
"""

from collections.abc import Callable, Sequence
from types import MethodType
from typing import Any, NoReturn

import torch
from torch import nn

from vllm_ext_ascend.errors import InputError
from vllm_ext_ascend.layers.withheld import withheld
from vllm_ext_ascend.weights.layout import Role, StoredModule
from vllm_ext_ascend.weights.weight import QuantizedWeight

SCALE_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
FIELDS = (Role.CODES, Role.SCALES, Role.ZEROS)


def add_parameters(
    layer: nn.Module,
    module: StoredModule,
    shape: Sequence[int],
    loader: Callable[..., Any],
    prefix: str = "",
) -> dict[str, Any]:
    """Add one for each leaf, for weights of `shape`. `loader` takes the layer first."""
    *outer, columns = shape
    scheme = module.scheme
    signed = scheme.bits == 8 and not scheme.floating
    forms = {
        Role.CODES: ((*outer, columns * scheme.bits // 8), torch.int8 if signed else torch.uint8),
        Role.SCALES: ((*outer, scheme.groups(columns)), SCALE_DTYPES[module.scale_dtype]),
        Role.FACTOR: ((*outer, 1), torch.float32),
        Role.ZEROS: ((*outer, scheme.groups(columns)), torch.int8),
    }
    added = {}
    for leaf, role in module.leaves.items():
        size, dtype = forms.get(role, ((0,), torch.int32))
        added[leaf] = nn.Parameter(torch.empty(size, dtype=dtype), requires_grad=False)
        # A bound method, because vLLM's reload records cut only that kind of reference to a layer.
        vars(added[leaf]).update(leaf=leaf, weight_loader=MethodType(loader, layer))
        layer.register_parameter(prefix + leaf, added[leaf])
    return added


def is_split_by_columns(module: StoredModule, leaf: str) -> bool:
    role = module.leaves[leaf]
    return role is Role.CODES or (module.scheme.group is not None and role is not Role.FACTOR)


def destination(
    param: nn.Parameter, tensor: torch.Tensor, **attributes: Any
) -> tuple[nn.Parameter, torch.Tensor]:
    """Return what to hand to a layer's own loader: the same memory, with these attributes."""
    data = param.data
    if data.is_floating_point() and tensor.is_floating_point():
        tensor = tensor.to(data.dtype)
    if data.dtype != tensor.dtype:
        raise TypeError(f"the layer holds {data.dtype}, but the tensor is {tensor.dtype}")
    if data.dtype == torch.bfloat16:
        # A table's loader zeroes its padding, and the Ascend 310P cannot fill a BF16 tensor.
        data, tensor = data.view(torch.float16), tensor.view(torch.float16)
    view = nn.Parameter(data, requires_grad=False)
    vars(view).update(attributes)
    return view, tensor


def loaded_weight(layer: nn.Module, module: StoredModule, prefix: str = "") -> QuantizedWeight:
    roles = [role for role in FIELDS if role in module.leaves.values()]
    codes, scales, *zeros = (getattr(layer, prefix + module.leaf(role)).data for role in roles)
    if Role.FACTOR in module.leaves.values():
        scales = scales.float() * getattr(layer, prefix + module.leaf(Role.FACTOR)).data
    return QuantizedWeight(module.scheme, codes, scales, *zeros)


def release(layer: nn.Module, module: StoredModule, prefix: str = "") -> None:
    """Free the loaded tensors once they are converted, before a kernel makes its own copy."""
    for leaf, role in module.leaves.items():
        if role in (*FIELDS, Role.FACTOR):
            parameter = getattr(layer, prefix + leaf)
            parameter.data = parameter.data.new_empty(0)


def keep_operands(
    layer: nn.Module, module: StoredModule, operands: Sequence[torch.Tensor], prefix: str = ""
) -> list[str]:
    """Replace the loaded parameters, and return the new ones' names.

    The first takes the codes' name, under which LoRA looks for a layer's device. No other keeps its
    name, since vllm-ascend takes a layer with a `weight_scale` for one of its own.
    """
    names = [prefix + module.leaf(role) for role in FIELDS if role in module.leaves.values()]
    loaded = {name: layer._parameters.pop(name) for name in names}
    names[1:] = [f"{prefix}operand_{index}" for index in range(1, len(operands))]
    for name, operand in zip(names, operands, strict=False):
        if (parameter := loaded.get(name)) is not None and _same(parameter, operand):
            layer.register_parameter(name, parameter)
        else:
            keep(layer, name, operand)
    return names[: len(operands)]


def keep(layer: nn.Module, name: str, operand: torch.Tensor) -> None:
    parameter = nn.Parameter(operand, requires_grad=False)
    vars(parameter)["weight_loader"] = _refuse_update
    layer.register_parameter(name, parameter)


def withhold(layer: nn.Module, codes: str, name: str, *width: int) -> str:
    """Move the codes out of the model's reach, and return their new name.

    A drafter shares a table only if it finds its own `width` there.
    """
    keep(layer, "operand_0", held := layer.get_parameter(codes).data)
    layer.register_parameter(codes, withheld(held.new_empty(0, *width), name))
    vars(getattr(layer, codes))["weight_loader"] = _refuse_update
    return "operand_0"


def _same(one: torch.Tensor, other: torch.Tensor) -> bool:
    first, second = ((t.data_ptr(), t.dtype, t.shape, t.stride()) for t in (one, other))
    return first == second


def _refuse_update(*_: Any, **__: Any) -> NoReturn:
    raise InputError("a weight was repacked for its kernel; update it through `reload_weights`")
