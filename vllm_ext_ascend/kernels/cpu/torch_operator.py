"""Register `csrc/operator.h` with torch. A call through Python would cost a small layer's time."""

import ctypes
import functools
import hashlib
from pathlib import Path

import torch

from vllm_ext_ascend.kernels.base import Operands
from vllm_ext_ascend.kernels.cpu.library import NativeMatmul, load
from vllm_ext_ascend.logs import logger

_FUNCTIONS = (
    *("get_data_ptr", "get_numel", "get_dtype", "is_contiguous"),
    *("empty_strided", "delete_tensor_object"),
)
_ARGUMENTS = "int kernel, Tensor x, Tensor codes, Tensor scales, Tensor zeros"
_LIBRARY = torch.library.Library("ext_ascend", "FRAGMENT")
_ROWS: dict[int, int] = {}


def register(key: str, native: NativeMatmul, variants: bytes) -> int | None:
    """Return a kernel's number, which is the same in every process, as cached graphs need."""
    if native.library is not load() or (interface := _interface()) is None:
        return None
    number = int.from_bytes(hashlib.sha256(key.encode()).digest()[:7], "little")
    dtype = getattr(interface, f"aoti_torch_dtype_{str(native.dtype).removeprefix('torch.')}")()
    native.library.add_kernel(number, native.layout, dtype, variants, len(variants))
    _ROWS[number] = native.rows
    return number


def call(
    number: int, x: torch.Tensor, operands: Operands, bias: torch.Tensor | None
) -> torch.Tensor:
    # With no zero points, the scales stand in for them and are not read.
    x = x.reshape(-1, x.shape[-1]).contiguous()
    arguments = number, x, operands[0], operands[1], operands[-1]
    if bias is None:
        return torch.ops.ext_ascend.cpu_matmul.default(*arguments)
    return torch.ops.ext_ascend.cpu_addmm.default(*arguments, bias.to(x.dtype).contiguous())


def _fake(kernel: int, x: torch.Tensor, *_: torch.Tensor) -> torch.Tensor:
    return x.new_empty(x.shape[0], _ROWS[kernel])


@functools.cache
def _interface() -> ctypes.CDLL | None:
    try:
        interface = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libtorch_cpu.so"))
        functions = [getattr(interface, f"aoti_torch_{name}") for name in _FUNCTIONS]
        begin, implement = interface.aoti_torch_library_init_impl, interface.aoti_torch_library_impl
    except (AttributeError, OSError) as error:
        logger.info("Compiled models call the CPU kernels through Python: %s", error)
        return None
    library, handle = load(), ctypes.c_void_p()
    addresses = [ctypes.cast(function, ctypes.c_void_p) for function in functions]
    library.set_torch_functions((ctypes.c_void_p * len(addresses))(*addresses))
    failed = begin(b"ext_ascend", b"CPU", b"torch_operator.py", 0, ctypes.byref(handle))
    for name, arguments in (
        ("cpu_matmul", _ARGUMENTS),
        ("cpu_addmm", f"{_ARGUMENTS}, Tensor bias"),
    ):
        _LIBRARY.define(f"{name}({arguments}) -> Tensor")
        torch.library.register_fake(f"ext_ascend::{name}", _fake, lib=_LIBRARY)
        failed = failed or implement(handle, name.encode(), library.call_operator)
    if failed:
        raise RuntimeError("torch refused the CPU kernels' operator")
    return interface
