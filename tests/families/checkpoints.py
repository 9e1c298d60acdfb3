"""A family's quantized checkpoints, each with its decoded twin at `layouts.decoded(folder)`.

The GPTQ and AWQ files come from `tests.support.layouts`, not from those tools.
"""

import re
import shutil

import torch

from tests.quantizer.families import decoded, read_config
from tests.support import layouts, models, oracle
from vllm_ext_ascend.cli import main

_ROUTER = re.compile(r"\.(gate|router(\.\w+)?|shared_expert_gate)$")
_STACKED = re.compile(r"(.*\.experts)\.(gate_up|down)_proj")
_CONV_1D = ("gpt2",)


def ours(dense, folder):
    if not main(["quantize", str(dense), "-o", str(folder), "--scheme", "w4a16", "--no-calibrate"]):
        write_twin(dense, folder, decoded(folder))


def gptq(dense, folder):
    """As Optimum with AutoGPTQ: every linear layer in a block, and a bias for each."""
    names = _write(dense, folder, "gptq", layouts.Spec(), routers=True)

    def pad(tensors):
        for name in names:
            tensors.setdefault(f"{name}.bias", torch.zeros_like(tensors[f"{name}.scales"][0]))

    models.edit_tensors(folder, pad)


def awq(dense, folder):
    """As AutoAWQ: every linear layer in a block but the routers."""
    _write(dense, folder, "awq", layouts.Spec(symmetric=False), routers=False)


def _write(dense, folder, method, spec, routers):
    linear = shutil.copytree(dense, folder.with_name(f"{folder.name}-linear"))
    transposed = read_config(dense)["model_type"] in _CONV_1D
    names = []

    def as_linear_layers(tensors):
        _unstack(tensors)
        for name in [name.removesuffix(".weight") for name in tensors if name.endswith(".weight")]:
            weight = tensors[f"{name}.weight"]
            if weight.ndim == 2 and re.search(r"\.\d+\.", name):
                fits = weight.shape[1] % spec.group == 0
                if fits and (routers or not (len(weight) % 8 or _ROUTER.search(name))):
                    tensors[f"{name}.weight"] = weight.T if transposed else weight
                    names.append(name)

    models.edit_tensors(linear, as_linear_layers)
    layouts.save(linear, folder, method, {f"({'|'.join(map(re.escape, names))})$": spec})
    values = oracle.stored_tensors(layouts.decoded(folder))
    values |= {f"{name}.weight": values[f"{name}.weight"].T for name in names if transposed}
    values = {name: tensor.clone() for name, tensor in values.items()}
    shutil.rmtree(layouts.decoded(folder))
    write_twin(dense, folder, values)
    return names


def _unstack(tensors):
    """Those tools store experts one by one, or else leave them dense."""
    for block in {match[1] for match in map(_STACKED.fullmatch, tensors) if match}:
        up, down = tensors[f"{block}.gate_up_proj"], tensors[f"{block}.down_proj"]
        if up.shape[2] == down.shape[1] and f"{block}.down_proj_bias" not in tensors:
            del tensors[f"{block}.gate_up_proj"], tensors[f"{block}.down_proj"]
            for leaf, stack in zip(("gate", "up", "down"), (*up.chunk(2, 1), down), strict=True):
                for index, matrix in enumerate(stack):
                    tensors[f"{block}.{index}.{leaf}_proj.weight"] = matrix.clone()


def write_twin(dense, folder, values):
    """Store `values` under the names and in the shapes of the dense model."""

    def replace(tensors):
        for name, tensor in tensors.items():
            tensors[name] = values[name] if name in values else _stack(name, tensor.shape, values)

    models.edit_tensors(shutil.copytree(dense, layouts.decoded(folder)), replace)


def _stack(name, shape, values):
    block = re.sub(r"(\.experts)?\.\w+(\.weight)?$", ".experts", name)
    down = "down" in name or "output" in name
    leaves = ("down_proj", "w2") if down else ("gate_proj", "up_proj", "w1", "w3")
    experts = [[f"{block}.{n}.{leaf}.weight" for leaf in leaves] for n in range(shape[0])]
    stack = torch.stack([torch.cat([values[n] for n in names if n in values]) for names in experts])
    return stack if stack.shape == shape else stack.mT
