"""Triton with no GPU: run kernels in its interpreter, or compile them for a named GPU."""

import contextlib
import functools
import types
from unittest import mock

import numpy as np
import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.language.extra import libdevice
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle


@contextlib.contextmanager
def interpreted():
    """Interpret every launch. Unlike TRITON_INTERPRET, this ends with the block."""
    twin = functools.cache(interpreter.InterpretedFunction)

    def run(kernel, *args, **kwargs):
        return twin(kernel.fn).run(*args, **kwargs)

    def call(kernel, *args, **kwargs):
        return twin(kernel.fn).rewrite()(*args, **kwargs)

    @functools.cache
    def patch_language(original=interpreter._patch_lang):
        """Triton would do and undo this at each launch, which takes longer than most kernels."""
        scope = original(types.SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
        undo.callback(scope.restore)
        return types.SimpleNamespace(restore=lambda: None)

    with (
        mock.patch.multiple(triton.JITFunction, run=run, __call__=call),
        mock.patch.object(interpreter, "_patch_lang", lambda _: patch_language()),
        mock.patch.multiple(InterpreterBuilder, create=True, **_for_bfloat16()),
        mock.patch.object(libdevice, "log1p", lambda x: tl.log(1 + x)),  # It has no body here.
        contextlib.ExitStack() as undo,
    ):
        yield


def _for_bfloat16():
    """The interpreter holds BF16 as uint16 and would do integer arithmetic on it."""
    cast, binary, dot = (
        getattr(InterpreterBuilder, name) for name in ("cast_impl", "binary_op", "create_dot")
    )

    def wide(value):
        if value.dtype.scalar != tl.bfloat16:
            return value
        return TensorHandle((value.data.astype(np.uint32) << 16).view(np.float32), tl.float32)

    def narrow(data):
        rounded = torch.tensor(data, dtype=torch.float32).bfloat16()
        return TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)

    def cast_impl(builder, value, dtype):
        if dtype.scalar == tl.bfloat16:
            return narrow(wide(value).data)
        return cast(builder, wide(value), dtype)

    def binary_op(builder, left, right, operation):
        result = binary(builder, wide(left), wide(right), operation)
        if operation.__name__.startswith(("less", "greater", "equal", "not_equal")):
            return TensorHandle(result.data != 0, tl.int1)  # Triton labels it like its operands.
        return narrow(result.data) if left.dtype.scalar == tl.bfloat16 else result

    def create_dot(builder, left, right, *rest):
        return dot(builder, wide(left), wide(right), *rest)

    methods = {method.__name__: method for method in (cast_impl, binary_op, create_dot)}
    return methods | {"get_bf16": lambda _, value: narrow([value])}


@contextlib.contextmanager
def compiled_for(capability):
    """Compile every launch exactly as that GPU would, and run none. Yield the binaries."""
    binaries = []
    driver = types.SimpleNamespace(
        get_current_device=lambda: f"sm_{capability}",
        get_current_stream=lambda _: None,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )

    def run(kernel, *args, warmup, original=triton.JITFunction.run, **kwargs):
        binaries.append(original(kernel, *args, warmup=True, **kwargs))

    with (
        mock.patch.object(triton.runtime.driver, "_active", driver),
        mock.patch.object(triton.JITFunction, "run", run),
    ):
        yield binaries
