"""Inductor with no GPU: the kernels that it would write for an H100, compiled and never run."""

import re
from unittest import mock

import torch
import triton
from torch._dispatch.python import enable_python_dispatcher
from torch._inductor.codecache import PyCodeCache
from torch._inductor.debug import DebugContext
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.graph import GraphLowering
from torch._inductor.runtime.hints import DeviceProperties
from torch._inductor.virtualized import V
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

H100 = DeviceProperties("cuda", 0, 132, 90, 9, 65536, 2048, warp_size=32)


def pointwise_kernels(function, width, *shapes):
    """Return each kernel's PTX, for BF16 inputs: any number of tokens by `width`, then `shapes`."""
    with (
        mock.patch.object(DeviceProperties, "create", lambda *_: H100),
        mock.patch("torch.cuda.get_device_capability", lambda *_: (9, 0)),
        mock.patch("torch._inductor.scheduler.has_triton", lambda: True),
        mock.patch("torch.utils._triton.triton_hash_with_backend", lambda: ""),
        mock.patch("torch._inductor.runtime.triton_helpers.set_driver_to_gpu"),
    ):
        sources = re.findall(r"'''(.*?)'''", _wrapper(function, width, shapes), re.DOTALL)
        return [_ptx(source) for source in sources if "@triton.jit" in source]


def _wrapper(function, width, shapes):
    mode = FakeTensorMode(shape_env=(symbols := ShapeEnv()))
    symbol = symbols.create_symbol(8192, torch._dynamo.source.ConstantSource("tokens"))
    tokens = symbols.create_symintnode(symbol, hint=8192)
    with mode, enable_python_dispatcher():
        shapes = (tokens, width), *shapes
        inputs = tokens, *(torch.empty(s, dtype=torch.bfloat16, device="cuda:0") for s in shapes)
        trace = make_fx(lambda _, *xs: (function(*xs),), select_decomp_table(), "symbolic")
        module = trace(*inputs)
    graph = GraphLowering(module, inputs, shape_env=symbols, is_inference=True)
    with V.set_fake_mode(mode), V.set_debug_handler(DebugContext()), V.set_graph_handler(graph):
        graph.run(*inputs)
        return graph.codegen()[0].value


def _ptx(source):
    """With the block and warps that Inductor tries first for a large input."""
    kernel = getattr(PyCodeCache.load(source), re.search(r"def (triton_\w+)", source)[1])
    meta = kernel.triton_meta
    program = ASTSource(kernel.fn, meta["signature"], {"XBLOCK": 1024}, meta["configs"][0])
    return triton.compile(program, GPUTarget("cuda", 90, 32), {"num_warps": 4}).asm["ptx"]
