"""Every backend, behind one interface that takes and gives tensors on the host."""

import contextlib

import pytest
import torch

from tests.support import npu_double
from vllm_ext_ascend import ops
from vllm_ext_ascend.ops import cpu, cpu_build, npu
from vllm_ext_ascend.ops.backends import Backend
from vllm_ext_ascend.ops.routes import MANY

CPU = torch.device("cpu")
AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
DTYPES = [torch.bfloat16, torch.float16, torch.float32]


class Subject:
    def __init__(self, backend, rules=contextlib.nullcontext, dtypes=DTYPES):
        self.backend, self.rules, self.dtypes = backend, rules, dtypes

    def require(self, dtype):
        """A route that failed its check would be replaced, and so would pass every test."""
        if dtype not in self.dtypes:
            pytest.skip(f"this chip has no {dtype}")
        assert not self.backend.problem
        assert not [(str(r), o.problem) for r, o in self.backend.check(dtype).items() if o.problem]

    def linear(self, x, *operands):
        return self._call(self.backend.linear, x.dtype, (x, *operands))

    def embedding(self, *operands):
        return self._call(self.backend.embedding, operands[-1], operands)

    def _call(self, operation, dtype, operands):
        self.require(dtype)
        moved = [self._move(o) if isinstance(o, torch.Tensor) else o for o in operands]
        with self.rules():
            result = operation(*moved)
        return result.cpu()

    def _move(self, tensor):
        """Keep the strides, which `to` would not."""
        whole = tensor.as_strided((tensor.untyped_storage().nbytes() // tensor.itemsize,), (1,), 0)
        layout = tensor.shape, tensor.stride(), tensor.storage_offset()
        return whole.to(self.backend.device).as_strided(*layout)


def _dtypes_of(chip):
    return DTYPES[1:] if chip == "310P" else DTYPES


def _portable():
    yield Subject(Backend(CPU))


def _cpu(target, expand_from):
    yield Subject(Backend(CPU, cpu.routes_of(cpu_build.build(target), expand_from)))


def _interpreter():
    pytest.importorskip("triton")
    from tests.support import triton_host
    from vllm_ext_ascend.ops import cuda

    with triton_host.interpreted():
        yield Subject(Backend(CPU, cuda.routes_of(processors=3)))


def _double(chip):
    with npu_double.installed(chip) as double:
        yield Subject(Backend(CPU, npu.routes(CPU)), double.graph_rules, _dtypes_of(chip))


def _device(kind):
    dtypes = _dtypes_of(npu.chip()) if kind == "npu" else DTYPES
    yield Subject(ops.backend_for(torch.device(kind, 0)), dtypes=dtypes)


SUBJECTS = [
    pytest.param((_portable,), id="portable"),
    pytest.param((_cpu, cpu_build.NATIVE, MANY), id="cpu-fused"),
    pytest.param((_cpu, cpu_build.NATIVE, 1), id="cpu-expanded"),
    pytest.param((_cpu, (), MANY), id="cpu-baseline"),
    *([pytest.param((_cpu, ("-march=haswell",), MANY), id="cpu-avx2")] if AVX512 else []),
    pytest.param((_interpreter,), id="triton-interpreter"),
    *(pytest.param((_double, chip), id=f"double-{chip}") for chip in npu_double.SOC_VERSIONS),
    pytest.param((_device, "cuda"), id="cuda", marks=pytest.mark.cuda),
    pytest.param((_device, "npu"), id="npu", marks=pytest.mark.npu),
]


@pytest.fixture(scope="module", params=SUBJECTS)
def subject(request):
    make, *arguments = request.param
    yield from make(*arguments)
