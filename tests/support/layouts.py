"""Write small models in the hub's layouts, from their descriptions. Nothing of the plugin.

`save` also writes the decoded weights, as a dense model for the oracle, to `decoded(folder)`.
"""

import re
import shutil
from dataclasses import dataclass

import numpy as np
import torch

from tests.support import models

LINEARS = r".*(q|k|v|o|gate|up|down|qkv|gate_up|out|q_a|q_b|kv_b)_proj$|.*(_with_mqa|_qkvz)$"
_AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]


@dataclass(frozen=True)
class Spec:
    bits: int = 4
    group: int | None = 32
    symmetric: bool = True
    desc_act: bool = False
    w8a8: bool = False


def decoded(folder):
    return folder.with_name(f"{folder.name}-decoded")


def save(dense, folder, method, specs, version=1, same_order=True):
    """`specs` is one `Spec` for all linears, or maps patterns to them; the first match wins."""
    specs = specs if isinstance(specs, dict) else {LINEARS: specs}
    values, dense_linears = {}, []

    def convert(tensors):
        for name in [n.removesuffix(".weight") for n in tensors if n.endswith(".weight")]:
            if spec := next((s for pattern, s in specs.items() if re.match(pattern, name)), None):
                matrix = tensors.pop(f"{name}.weight").float()
                seed = 0 if same_order else len(values)
                dtype = torch.bfloat16 if method == "compressed-tensors" else torch.float16
                *parts, values[f"{name}.weight"] = _round(matrix, spec, seed, dtype)
                stored = _WRITERS[method](spec, *parts, version)
                tensors |= {f"{name}.{leaf}": tensor for leaf, tensor in stored.items()}
            elif tensors[f"{name}.weight"].ndim == 2 and re.search(r"\.\d+\.", name):
                dense_linears.append(name)

    models.edit_tensors(shutil.copytree(dense, folder), convert)
    config = _config(method, specs, version)
    if "ignore" in config:  # As llm-compressor lists the layers that it left dense.
        config["ignore"] = sorted({*config["ignore"], *dense_linears})
    models.edit_config(folder, quantization_config=config)
    models.edit_tensors(shutil.copytree(dense, decoded(folder)), lambda t: t.update(values))
    return folder


def _round(matrix, spec, seed, dtype):
    """Return unsigned codes, scales, unsigned zero points, each column's group, and the values."""
    columns, top = matrix.shape[1], 2**spec.bits - 1
    groups = torch.arange(columns) // (spec.group or columns)
    if spec.desc_act:
        groups = groups[torch.randperm(columns, generator=torch.Generator().manual_seed(seed))]
    parts = [matrix[:, groups == group] for group in groups.unique()]
    low, high = (torch.stack([f(part, 1) for part in parts], 1) for f in (torch.amin, torch.amax))
    if spec.symmetric:
        scales = (2 * torch.maximum(high, -low) / top).to(dtype)
        zeros = torch.full(scales.shape, (top + 1) // 2)
    else:
        scales = ((high - low) / top).to(dtype)
        zeros = (-low / scales).round().clamp(0, top).long()
        zeros[0, 0], zeros[1, 0] = 0, top  # Both ends, where GPTQ's first version wraps.
    step, zero = scales.float()[:, groups], zeros[:, groups]
    codes = (matrix / step + zero).round().clamp(0, top).long()
    return codes, scales, zeros, groups.int(), (codes - zero) * step


def _words(codes, bits):
    """Pack the last dimension, from the low bits up."""
    count = 32 // bits
    array = np.pad(codes.numpy().astype(np.uint32), ((0, 0), (0, -codes.shape[1] % count)))
    shifted = array.reshape(len(array), -1, count) << np.arange(0, 32, bits, dtype=np.uint32)
    return torch.from_numpy(np.bitwise_or.reduce(shifted, axis=-1).view(np.int32))


def _awq(spec, codes, scales, zeros, groups, version):
    def pack(matrix):
        return _words(matrix.T.unflatten(1, (-1, 8))[..., _AWQ_ORDER].flatten(1), 4)

    return {"qweight": pack(codes), "scales": scales.T, "qzeros": pack(zeros)}


def _gptq(spec, codes, scales, zeros, groups, version):
    zeros = (zeros - int(version == 1)) % 2**spec.bits
    packed = {"qweight": _words(codes, spec.bits).T, "qzeros": _words(zeros.T, spec.bits)}
    return packed | {"scales": scales.T, "g_idx": groups}


def _compressed_tensors(spec, codes, scales, zeros, groups, version):
    if spec.w8a8:
        return {"weight": (codes - 128).char(), "weight_scale": scales}
    tensors = {"weight_packed": _words(codes, spec.bits), "weight_scale": scales}
    tensors["weight_shape"] = torch.tensor(codes.shape)
    if not spec.symmetric:
        tensors["weight_zero_point"] = _words(zeros.T, spec.bits).T
    return tensors | ({"weight_g_idx": groups} if spec.desc_act else {})


_WRITERS = {"awq": _awq, "gptq": _gptq, "compressed-tensors": _compressed_tensors}


def _config(method, specs, version):
    *exceptions, (_, usual) = specs.items()

    def gptq(spec):
        keys = {"bits": spec.bits, "group_size": spec.group or -1}
        return keys | {"sym": spec.symmetric, "desc_act": spec.desc_act}

    if method == "awq":
        keys = {"bits": 4, "group_size": usual.group or -1, "zero_point": True, "version": "GEMM"}
    elif method == "gptq":
        keys = gptq(usual) | {"checkpoint_format": "gptq" if version == 1 else "gptq_v2"}
        keys["dynamic"] = {f"+:{pattern}": gptq(spec) for pattern, spec in exceptions}
    else:
        targets = [*((f"re:{pattern}", spec) for pattern, spec in exceptions), ("Linear", usual)]
        groups = {f"group_{i}": _config_group(*pair) for i, pair in enumerate(targets)}
        formats = {group["format"] for group in groups.values()}
        keys = {"config_groups": groups, "quantization_status": "compressed"}
        keys["format"] = formats.pop() if len(formats) == 1 else "mixed-precision"
        keys["ignore"] = ["lm_head"]
    return {"quant_method": method, **keys}


def _config_group(target, spec):
    weights = {"num_bits": spec.bits, "type": "int", "symmetric": spec.symmetric}
    weights |= {"strategy": "group" if spec.group else "channel", "group_size": spec.group}
    inputs = {"num_bits": 8, "type": "int", "strategy": "token", "dynamic": True}
    return {
        "targets": [target],
        "weights": weights | {"actorder": "group" if spec.desc_act else None},
        "input_activations": inputs if spec.w8a8 else None,
        "format": "int-quantized" if spec.w8a8 else "pack-quantized",
    }
