"""Run vllm-ascend's own Triton kernels in the interpreter, with Triton-Ascend's extensions."""

import contextlib
import functools
import types

import numpy as np
import triton
import triton.language as tl
from triton import _utils
from triton.backends import backends
from triton.backends.compiler import GPUTarget
from triton.language.semantic import TritonSemantic
from triton.runtime import interpreter
from triton.runtime.interpreter import TensorHandle, interpreter_builder

from tests.support import triton_host
from tests.support.ascend.graphs import launch
from tests.support.ascend.operators.rotary import triton_rope
from vllm_ext_ascend.patching import wrap

_CORES = {"num_aicore": 2, "num_vectorcore": 2, "multiprocessor_count": 2, "max_shared_mem": 2**18}
_DRIVER = types.SimpleNamespace(
    is_active=lambda: True,
    utils=types.SimpleNamespace(get_device_properties=lambda _: _CORES),
    get_current_target=lambda: GPUTarget("npu", "Ascend910B", 0),
    get_current_device=lambda: 0,
    get_benchmarker=lambda: None,
)


@contextlib.contextmanager
def interpreted():
    """For the rest of the process: not all of this is undone."""
    # vLLM keeps Triton on for one active driver that is not the CPU's. Its CPU build needs that.
    backends["ascend"] = backends["cpu"] = types.SimpleNamespace(driver=_DRIVER, compiler=None)
    triton.runtime.driver.set_active(_DRIVER)
    triton.runtime.Autotuner.run = _run_first_config
    tl.extract_slice, tl.insert_slice, tl.get_element = _extract_slice, _insert_slice, _get_element
    tl.extra.cann = types.SimpleNamespace(extension=types.SimpleNamespace(sort=_sort))
    _utils.is_power_of_two, TritonSemantic.arange = lambda _: True, _arange
    object.__setattr__(interpreter_builder.options, "sanitize_overflow", False)  # Slow.
    wrap(interpreter, "_patch_lang_core", _with_tensors_in_loops)
    with triton_host.interpreted():
        triton.JITFunction.run = functools.partialmethod(_run, interpret=triton.JITFunction.run)
        yield


def _run(kernel, *args, interpret, **kwargs):
    if kernel.fn.__name__ == "_triton_rope":
        return launch(triton_rope, *args, **kwargs)
    return launch(interpret, kernel, *args, **kwargs)


def _run_first_config(tuner, *args, **kwargs):
    return tuner.fn.run(*args, **kwargs, **tuner.configs[0].all_kwargs())


def _arange(semantic, start, end, *, ret_ty=None):
    """Blocks need not be a power of two."""
    kind, builder = ret_ty or tl.block_type(tl.int32, [end - start]), semantic.builder
    return semantic.tensor(builder.create_make_range(kind.to_ir(builder), start, end), kind)


def _with_tensors_in_loops(original, language, scope):
    """Compiled, a loop's variable is a tensor. The interpreter gives a Python integer."""
    original(language, scope)
    numbers = language.range

    def tensors(*bounds, **options):
        like = next((bound for bound in bounds if isinstance(bound, tl.tensor)), None)
        for number in numbers(*bounds, **options):
            yield number if like is None else _scalar(number, like)

    scope.set_attr(language, "range", tensors)


def _scalar(number, like):
    data = np.array([number], like.handle.data.dtype)
    return tl.tensor(TensorHandle(data, like.handle.dtype), like.dtype)


def _number(value):
    if isinstance(value, tl.tensor):
        return int(value.handle.data.item())
    return int(getattr(value, "value", value))


def _window(*offsets_sizes_strides):
    triples = zip(*(map(_number, part) for part in offsets_sizes_strides), strict=True)
    return tuple(slice(start, start + size * step, step) for start, size, step in triples)


def _block(data, like):
    kind = tl.block_type(like.dtype, list(data.shape))
    return tl.tensor(TensorHandle(np.array(data), like.handle.dtype), kind)


def _extract_slice(whole, offsets, sizes, strides):
    return _block(whole.handle.data[_window(offsets, sizes, strides)], whole)


def _insert_slice(whole, part, offsets, sizes, strides):
    data = whole.handle.data.copy()
    data[_window(offsets, sizes, strides)] = part.handle.data
    return _block(data, whole)


def _sort(block, dim, descending):
    data = np.sort(block.handle.data, dim)
    return _block(np.flip(data, dim) if descending else data, block)


def _get_element(whole, index):
    return _scalar(whole.handle.data[tuple(map(_number, index))], whole)
