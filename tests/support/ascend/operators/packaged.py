"""Doubles of `cann_ops_transformer` and `cann_ops_nn`, two Python packages that come with CANN.

They have no published schemas, so a stand-in's signature follows vllm-ascend's calls. To add one,
list its module in `table.py` and write:

    @packaged(TRANSFORMER)
    def key_pool(x, ...): ...
"""

import functools
import importlib.machinery
import sys
import types

import torch

TRANSFORMER, NN = "cann_ops_transformer", "cann_ops_nn"
_KERNELS = []


def packaged(package, source=None):
    """`source` is the module below `ops` that builds the operator, if vllm-ascend imports that."""

    def add(kernel):
        _KERNELS.append((package, source, kernel))
        return kernel

    return add


def install(counted):
    """A package has only these operators, so vllm-ascend finds any other one absent."""
    for package, source, kernel in _KERNELS:
        # vllm-ascend reads a signature to learn what the operator can do.
        name, call = kernel.__name__, functools.wraps(kernel)(counted(kernel))
        homes = [getattr(torch.ops, package), _module(package), _module(f"{package}.ops")]
        if source:
            built = source.rpartition(".")[2]
            inner = _module(f"{package}.ops.{source}.{built}")
            builder = types.SimpleNamespace(load=lambda: None)
            vars(inner).update({f"{built}_op_builder": builder, f"{built}_builder": builder})
            homes += [_module(f"{package}.ops.{source}"), inner]
        for home in homes:
            setattr(home, name, call)


def _module(name):
    if name not in sys.modules:
        module = sys.modules[name] = types.ModuleType(name)
        module.__spec__ = importlib.machinery.ModuleSpec(name, None, is_package=True)
        module.__path__ = []
        parent, _, leaf = name.rpartition(".")
        if parent:
            vars(_module(parent)).setdefault(leaf, module)
    return sys.modules[name]
