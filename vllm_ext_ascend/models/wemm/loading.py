"""Fill a Transformers model, built on the meta device, from a checkpoint."""

import torch
from torch import nn

from vllm_ext_ascend.errors import InputError
from vllm_ext_ascend.files.shards import Checkpoint
from vllm_ext_ascend.files.values import check_values
from vllm_ext_ascend.models.wemm.layers import CompressedEmbedding, CompressedLinear
from vllm_ext_ascend.weights.fp8_int4 import (
    Kind,
    Module,
    check_quantization_config,
    declared_quantization,
    is_compressed,
    read_layout,
)

_UNUSED = ("lm_head.", "mtp.")
_RESTORE = "restore the checkpoint, or use the config.json that belongs to it"


def load_checkpoint(model: nn.Module, checkpoint: Checkpoint) -> None:
    check_quantization_config(declared_quantization(checkpoint.config) or {})
    headers = {n: h for n, h in checkpoint.headers().items() if not n.startswith(_UNUSED)}
    quantized = any(is_compressed(name, header) for name, header in headers.items())
    layout = read_layout(headers) if quantized else {}
    shapes = {name: header.shape for name, header in headers.items()}
    for name, module in layout.items():
        shapes[f"{name}.weight"] = (module.rows, module.columns)
        del shapes[f"{name}.weight_scale"]
    _check_shapes(shapes, {name: tuple(p.shape) for name, p in model.named_parameters()})
    tensors = {name: checkpoint.read(name).clone() for name in headers}
    for name, tensor in tensors.items():
        check_values(name, tensor)
    for name, module in layout.items():
        model.set_submodule(name, _compress(model.get_submodule(name), module, tensors))
    model.load_state_dict(tensors, assign=True)


def _check_shapes(found: dict[str, tuple[int, ...]], needed: dict[str, tuple[int, ...]]) -> None:
    for name in {**found, **needed}:
        if name not in needed:
            raise InputError(f"{name} is unknown to the model; {_RESTORE}")
        if name not in found:
            raise InputError(f"{name} is missing; {_RESTORE}")
        if found[name] != needed[name]:
            raise InputError(f"{name} holds {found[name]} weights, not {needed[name]}; {_RESTORE}")


def _compress(dense: nn.Module, module: Module, tensors: dict[str, torch.Tensor]) -> nn.Module:
    stored = tensors[f"{module.name}.weight"], tensors[f"{module.name}.weight_scale"]
    if isinstance(dense, nn.Linear):
        return CompressedLinear(module.kind, *stored, dense.bias)
    if module.kind is not Kind.FP8_EMBEDDING or not module.name.endswith("embed_tokens"):
        raise InputError(f"{module.name}.weight cannot be an {module.kind.value}; {_RESTORE}")
    return CompressedEmbedding(module.kind, *stored)
