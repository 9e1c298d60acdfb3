"""A test double for `torch_npu` that runs on CPU tensors. It needs no vLLM.

Calls are parsed by the operator schemas of the real torch-npu wheel. Each operator computes the
documented result, and raises `Refused` for what the chip's documentation forbids.

    with npu_double.installed("A2") as npu:  # `import torch_npu` now gives the double
        with npu.graph_rules():              # optional: judge torch's own operators too
            y = npu.npu_rms_norm(x, gamma, 1e-6)
    assert npu.calls == ["npu_rms_norm"]

Add an operator from any file. It takes the chip, then the schema's arguments, with its defaults:

    @npu_double.operator
    def npu_fast_gelu(chip, x): ...
"""

import contextlib
import functools
import importlib.machinery
import re
import sys
import types
from pathlib import Path

import pytest
import torch
from torch.utils._pytree import tree_leaves

VENDOR = Path(sys.prefix) / "vendor"
SOC_VERSIONS = {"310P": 202, "A2": 223, "A3": 253, "950": 260}
ND, NZ = 2, 29
HALF = (torch.float16, torch.bfloat16)
_OPERATORS = {}
# These also take meta tensors, so that calls can be counted at real sizes.
_SHAPES_ONLY = (
    "npu_clipped_swiglu",
    "npu_dynamic_quant",
    "npu_format_cast",
    "npu_grouped_matmul",
    "npu_grouped_matmul_swiglu_quant",
    "npu_moe_init_routing_v2",
    "npu_quant_matmul",
    "npu_quantize",
    "npu_swiglu",
    "npu_rotate_quant",
    "npu_weight_quant_batchmatmul",
)
LIBRARY = torch.library.Library("npu", "FRAGMENT")


class Refused(RuntimeError):
    """The chip's documentation does not allow this call."""


def require(condition, rule):
    if not condition:
        raise Refused(rule)


def operator(function):
    _OPERATORS[function.__name__] = function
    return function


@functools.cache
def schemas():
    if not VENDOR.exists():
        pytest.skip("the Ascend packages are missing; run `make setup`")
    found = re.findall(r"func: ((_?npu_\w+)\(.*)", (VENDOR / "torch_npu.yaml").read_text())
    return {name: schema for schema, name in found}


@functools.cache
def bound(name):
    """Let torch's dispatcher parse the arguments, as it does for the real operator."""
    LIBRARY.define(schemas()[name])
    overload = getattr(torch.ops.npu, name).default

    def kernel(*args, **kwargs):
        if name not in _OPERATORS:
            raise NotImplementedError(f"the double has no {name}; add it with npu_double.operator")
        double = sys.modules["torch_npu"]
        double.synchronize()
        double.calls.append(name)
        if name in double.faulty:
            double.fault = f"{name} faulted in the task queue"
            double.synchronize()
        check_dtypes(double.chip, name, (args, kwargs))
        rest = overload._schema.arguments[len(args) :]
        defaults = [kwargs.get(argument.name, argument.default_value) for argument in rest]
        return _OPERATORS[name](double.chip, *args, *defaults)

    LIBRARY.impl(name, kernel, "CPU")
    if name in _SHAPES_ONLY:
        LIBRARY.impl(name, kernel, "Meta")
    return overload


def check_dtypes(chip, name, values):
    dtypes = {value.dtype for value in tree_leaves(values) if isinstance(value, torch.Tensor)}
    require(chip == "950" or not any("float8" in str(d) for d in dtypes), f"{name}: no float8")
    require(chip != "310P" or torch.bfloat16 not in dtypes, f"{name}: no bfloat16")


class NpuDouble(types.ModuleType):
    def __init__(self, chip):
        super().__init__("torch_npu")
        self.__spec__ = importlib.machinery.ModuleSpec("torch_npu", None, is_package=True)
        self.__path__ = []
        self.chip = chip
        self.calls = []
        self.templates = []  # For each matmul, CANN's template and its workspace bytes.
        self.formats = []  # For each matmul on int8 inputs, its weight's format.
        self.faulty, self.fault = set(), None  # Operators that would fault, and the first that did.
        self.jit = chip == "310P"  # Whether operators are compiled as they are called.
        self.npu = types.SimpleNamespace(
            config=types.SimpleNamespace(allow_internal_format=False),
            get_soc_version=lambda: SOC_VERSIONS[chip],
            set_compile_mode=lambda jit_compile=False: setattr(self, "jit", jit_compile),
        )

    def __getattr__(self, name):
        if name not in schemas():
            raise AttributeError(f"torch_npu has no operator {name}")
        return bound(name)

    def synchronize(self, *_):
        """As on a chip, a fault in the task queue is final for the process."""
        if self.fault:
            raise RuntimeError(self.fault)

    def get_npu_format(self, x):
        return NZ if nz_of(x) else ND

    def graph_rules(self):
        """Judge torch's own operators too."""
        return importlib.import_module("tests.support.npu_rules").GraphRules(self.chip)


@contextlib.contextmanager
def installed(chip):
    schemas()
    importlib.import_module("tests.support.ascend.operators.experts")
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "torch_npu", NpuDouble(chip))
        patch.setattr(torch.cpu, "synchronize", sys.modules["torch_npu"].synchronize)
        yield sys.modules["torch_npu"]


def _norm(x, gamma, epsilon, offset=0):
    require(x.dtype in (*HALF, torch.float32), "x must be a float of 16 or 32 bits")
    require(gamma.dtype == x.dtype, "gamma must have the dtype of x")
    require(gamma.shape == x.shape[-gamma.ndim :], "gamma must have the last dimensions of x")
    rstd = (x.double().square().mean(tuple(range(-gamma.ndim, 0)), keepdim=True) + epsilon) ** -0.5
    return (x * rstd * (offset + gamma.double())).to(x.dtype), rstd.float()


@operator
def npu_rms_norm(chip, x, gamma, epsilon):
    require(2 <= x.ndim <= 8, "x must have 2 to 8 dimensions")
    return _norm(x, gamma, epsilon)


@operator
def npu_add_rms_norm(chip, x1, x2, gamma, epsilon):
    require((x1.shape, x1.dtype) == (x2.shape, x2.dtype), "x1 and x2 must be alike")
    return *_norm(x1 + x2, gamma, epsilon), x1 + x2


@operator
def npu_gemma_rms_norm(chip, x, gamma, epsilon):
    require(chip in ("A2", "A3"), "npu_gemma_rms_norm is for A2 and A3")
    require(x.numel() and x.is_contiguous() and gamma.is_contiguous(), "empty or strided input")
    return _norm(x, gamma, epsilon, offset=1)


@operator
def npu_swiglu(chip, x, dim):
    gate, up = x.double().chunk(2, dim)
    return (gate * gate.sigmoid() * up).to(x.dtype)


@operator
def npu_clipped_swiglu(chip, x, group_index, dim, alpha, limit, bias, interleaved):
    require(x.dtype in (*HALF, torch.float32), "x must be a float of 16 or 32 bits")
    require(x.ndim > 1 and x.is_contiguous(), "x must be contiguous, with two dimensions or more")
    require(x.shape[dim] % 2 == 0, "the split dimension must be even")
    require(group_index is None and dim in (-1, x.ndim - 1), "not in the double")
    gate, up = (x[..., 0::2], x[..., 1::2]) if interleaved else x.chunk(2, -1)
    gate, up = gate.double().clamp(max=limit), up.double().clamp(-limit, limit)
    return (gate * (alpha * gate).sigmoid() * (up + bias)).to(x.dtype)


@operator
def npu_format_cast(chip, x, acl_format, customize_dtype, input_dtype):
    """The format belongs to the storage, so a view keeps it and a copy is ND."""
    require(acl_format in (ND, NZ), "the double knows ND and NZ only")
    x = x.clone()
    x.untyped_storage().nz_of = x.dtype if acl_format == NZ else None
    return x


@operator
def _npu_format_cast(chip, x, acl_format):
    return npu_format_cast(chip, x, acl_format, None, None)


def nz_of(x):
    """Return the dtype for which a tensor's storage was tiled, or None if it is ND."""
    return getattr(x.untyped_storage(), "nz_of", None)
