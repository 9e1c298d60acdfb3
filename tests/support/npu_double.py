"""A test double for `torch_npu` that runs on CPU tensors. It needs no vLLM.

Calls are parsed by the operator schemas of the real torch-npu wheel. Each operator computes the
documented result, and raises `Refused` for what the chip's documentation forbids.

    with npu_double.installed("A2") as npu:  # `import torch_npu` now gives the double
        with npu.graph_rules():              # optional: judge torch's own operators too
            y = ops.npu.rms_norm(x, gamma, 1e-6)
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
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

VENDOR = Path(sys.prefix) / "vendor"
SOC_VERSIONS = {"310P": 202, "A2": 223, "A3": 253, "950": 260}
HALF = (torch.float16, torch.bfloat16)
_OPERATORS = {}
_LIBRARY = torch.library.Library("npu_double", "FRAGMENT")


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
def _bound(name):
    """Let torch's dispatcher parse the arguments, as it does for the real operator."""
    _LIBRARY.define(schemas()[name])
    bound = getattr(torch.ops.npu_double, name).default

    def kernel(*args, **kwargs):
        if name not in _OPERATORS:
            raise NotImplementedError(f"the double has no {name}; add it with npu_double.operator")
        double = sys.modules["torch_npu"]
        double.calls.append(name)
        _check_dtypes(double.chip, name, (args, kwargs))
        rest = bound._schema.arguments[len(args) :]
        defaults = [kwargs.get(argument.name, argument.default_value) for argument in rest]
        return _OPERATORS[name](double.chip, *args, *defaults)

    _LIBRARY.impl(name, kernel, "CPU")
    return bound


def _check_dtypes(chip, name, values):
    dtypes = {value.dtype for value in tree_leaves(values) if isinstance(value, torch.Tensor)}
    require(chip == "950" or not any("float8" in str(d) for d in dtypes), f"{name}: no float8")
    require(chip != "310P" or torch.bfloat16 not in dtypes, f"{name}: no bfloat16")


class _GraphRules(TorchDispatchMode):
    def __init__(self, chip):
        super().__init__()
        self.chip = chip

    def __torch_dispatch__(self, function, _, args=(), kwargs=None):
        kwargs = kwargs or {}
        name = function.name()
        if function.namespace == "ext_ascend" or function._can_decompose():
            with self:  # Judge the operators inside it.
                if function._can_decompose():
                    return function.decompose(*args, **kwargs)
                return function._op_dk(torch.DispatchKey.CompositeExplicitAutograd, *args, **kwargs)
        waits = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
        require(not waits & set(function.tags), f"{name}: the host would wait for the device")
        require(name != "aten::lift_fresh", f"{name}: a copy from the host")
        require(self.chip != "310P" or "rshift" not in name, f"{name}: no right shift")
        result = function(*args, **kwargs)
        if not function.is_view:
            _check_dtypes(self.chip, name, (args, kwargs, result))
        return result


class NpuDouble(types.ModuleType):
    def __init__(self, chip):
        super().__init__("torch_npu")
        self.__spec__ = importlib.machinery.ModuleSpec("torch_npu", None, is_package=True)
        self.__path__ = []
        self.chip = chip
        self.calls = []
        self.npu = types.SimpleNamespace(get_soc_version=lambda: SOC_VERSIONS[chip])

    def __getattr__(self, name):
        if name not in schemas():
            raise AttributeError(f"torch_npu has no operator {name}")
        return _bound(name)

    def graph_rules(self):
        """Refuse dtypes that the chip lacks, and what would stop the capture of an ACL graph."""
        return _GraphRules(self.chip)


@contextlib.contextmanager
def installed(chip):
    schemas()
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "torch_npu", NpuDouble(chip))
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
def npu_format_cast(chip, x, acl_format, customize_dtype, input_dtype):
    """The format changes how a tensor is stored, not its values."""
    require(acl_format in (2, 29), "the double knows ND and NZ only")
    return x.clone()


def _unpack(words):
    """Element i of an int32 lies in its bits 4i to 4i + 3."""
    nibbles = (words.long().unsqueeze(-1) >> torch.arange(0, 32, 4)) & 15
    return ((nibbles + 8) % 16 - 8).flatten(-2)


def _transposed(matrix):
    return matrix.ndim == 2 and matrix.stride() == (1, matrix.shape[0]) and matrix.numel() > 1


@operator
def npu_anti_quant(chip, x, scale, offset, dst_dtype, src_dtype):
    require(chip != "950", "npu_anti_quant is not documented for the 950")
    old = chip == "310P"
    require(x.dtype == torch.int8 or (x.dtype == torch.int32 and not old), "dtype of x")
    # The schema turns dtypes into numbers: 1 is int8, 5 float16, 15 bfloat16 and 16 quint4x2.
    require(src_dtype in (None, 1 if x.dtype == torch.int8 else 16), "src_dtype must match x")
    require(dst_dtype in (None, 5) or (dst_dtype == 15 and not old), "dst_dtype")
    require(x.dtype == torch.int8 or x.is_contiguous(), "int4 must be contiguous")
    values = x if x.dtype == torch.int8 else _unpack(x)
    require(scale.dtype in (torch.float32, torch.bfloat16), "dtype of scale")
    require(scale.shape in ((1,), values.shape[-1:]), "shape of scale")
    require(offset is None, "the double takes no offset")
    return (values * scale.double()).to(torch.bfloat16 if dst_dtype == 15 else torch.float16)


@operator
def npu_weight_quant_batchmatmul(
    chip, x, weight, scale, offset, quant_scale, quant_offset, bias, group, precise, weight_dtype
):
    unused = (offset, quant_scale, quant_offset, weight_dtype)
    require(all(value is None for value in unused) and not precise, "not in the double")
    require(x.dtype in HALF and x.ndim == weight.ndim == 2, "x must be a matrix of 16-bit floats")
    require(x.numel() and weight.numel(), "no empty tensors")
    require(x.is_contiguous() or (_transposed(x) and chip != "950"), "strided x")
    require(weight.is_contiguous() or _transposed(weight), "strided weight")
    require(scale.is_contiguous() or _transposed(scale), "strided scale")
    fp8, packed = weight.dtype == torch.float8_e4m3fn, weight.dtype == torch.int32
    require(weight.dtype == torch.int8 or fp8 or (packed and chip != "310P"), "dtype of weight")
    values = weight
    if packed:
        values = _unpack(weight.T).T if _transposed(weight) else _unpack(weight)
    depth, width = values.shape
    require(x.shape[1] == depth, "x and weight must have the same K")
    require(chip == "950" or max(depth, width) <= 65535, "K and N must be at most 65535")
    require(scale.dtype == x.dtype, "scale must have the dtype of x")
    if group:
        require(group % 32 == 0 and 32 <= group < depth, "group: a multiple of 32, below K")
        require(chip != "310P" and not fp8, "no groups on the 310P or with float8")
        require(scale.shape == (-(-depth // group), width), "shape of scale")
        alike = _transposed(scale) == _transposed(weight)
        require(chip != "950" or alike, "scale must be transposed like weight")
        scale = scale.repeat_interleave(group, dim=0)[:depth]
    else:
        whole = () if fp8 else ((1,), (1, 1))
        require(scale.shape in ((width,), (1, width), *whole), "shape of scale")
    result = x.double() @ (values.double() * scale.double()).to(x.dtype).double()
    if bias is not None:
        allowed = {torch.float32 if x.dtype == torch.bfloat16 else x.dtype}
        if chip == "950":
            allowed = {x.dtype} if fp8 else {x.dtype, *allowed}
        require(bias.dtype in allowed, "dtype of bias")
        require(bias.shape in ((width,), (1, width)) and bias.is_contiguous(), "shape of bias")
        result += bias
    return result.to(x.dtype)
