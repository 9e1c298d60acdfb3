"""The functions of `csrc/matmul.cpp`, on contiguous tensors."""

import contextlib
import ctypes
import enum
import functools
import struct
from collections.abc import Iterator, Sequence
from ctypes import c_char_p, c_int, c_int64, c_void_p

import torch
from torch.nn import functional

from vllm_ext_ascend.kernels.base import Matmul, Operands
from vllm_ext_ascend.kernels.cpu.build import NATIVE, build

_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_EXPANDED_WEIGHTS = 2**21


class Variant(enum.IntEnum):
    """The ways to multiply. `EXPANDED` decodes blocks of rows for torch's own matmul."""

    STREAM_FP32 = 0
    STREAM_BF16 = 1
    PANEL_FP32 = 2
    PANEL_BF16 = 3
    PANEL_INT8 = 4
    AMX = 5
    EXPANDED = 6

    def __str__(self) -> str:
        return self.name.lower().replace("_", " ")


class Library:
    def __init__(self, target: Sequence[str]) -> None:
        self.name, native = build(target)
        self.variants = {v for v in Variant if native.has_variant(v)} | {Variant.EXPANDED}
        head: list[type] = [c_char_p, c_void_p, c_void_p, c_int64]
        tail: list[type] = [c_int, c_void_p, c_void_p, c_void_p]
        self.multiply = _declare(native.multiply, *head, c_void_p, c_int, *tail)
        routing = (c_void_p, c_int64, c_int64, c_char_p, c_int64)
        self.multiply_experts = _declare(native.multiply_experts, *head, *routing, *tail)
        self.expand = _declare(native.expand, *head, *tail)
        self.rotate = _declare(native.rotate, *head, c_int)
        self._set_threads = native.set_threads

    @contextlib.contextmanager
    def one_thread(self) -> Iterator[None]:
        """It affects only the caller, and works where vLLM has disabled `torch.set_num_threads`."""
        threads = torch.get_num_threads()
        self._set_threads(1)
        try:
            yield
        finally:
            self._set_threads(threads)


@functools.cache
def load(target: tuple[str, ...] = NATIVE) -> Library:
    return Library(target)


class NativeMatmul:
    """A library's functions for one matmul. They trust the shapes and dtypes that they get."""

    def __init__(self, library: Library, matmul: Matmul) -> None:
        self.library, self.rows, self.columns = library, matmul.rows, matmul.columns
        self.dtype, scheme = matmul.dtype, matmul.scheme
        self._layout = struct.pack(  # `Layout` in job.h.
            "7q",
            2 * scheme.floating + scheme.bits // 8,
            *(matmul.rows, matmul.columns, scheme.groups(matmul.columns)),
            *(_DTYPES.index(matmul.dtype), _DTYPES.index(matmul.scale_dtype)),
            scheme.rotation or 0,
        )
        self._rotates = bool(scheme.rotation)

    def multiply(
        self, x: torch.Tensor, operands: Operands, bias: torch.Tensor | None, variant: int
    ) -> torch.Tensor:
        tokens = x.shape[0]
        out = x.new_empty(tokens, self.rows)
        if variant == _EXPANDED:
            return self._multiply_expanded(x, operands, bias, out)
        if bias is not None:
            bias = bias.contiguous()
        # Spelt out, since a model calls this a hundred times for each token.
        status = self.library.multiply(
            self._layout,
            x.data_ptr(),
            out.data_ptr(),
            tokens,
            None if bias is None else bias.data_ptr(),
            variant,
            torch.get_num_threads(),
            operands[0].data_ptr(),
            operands[1].data_ptr(),
            operands[2].data_ptr() if len(operands) > 2 else None,
        )
        if status:
            raise _error(status)
        return out

    def multiply_experts(
        self, x: torch.Tensor, ids: torch.Tensor, stacked: Operands, variants: bytes
    ) -> torch.Tensor:
        """`variants` has one for each count of an expert's tokens. The last serves all beyond."""
        tokens, picks = ids.shape
        out = x.new_empty(tokens, picks, self.rows)
        status = self.library.multiply_experts(
            *(self._layout, x.data_ptr(), out.data_ptr(), tokens * picks, ids.data_ptr()),
            *(picks if x.ndim == 2 else 1, stacked[0].shape[0], variants, len(variants) - 1),
            *_last_arguments(stacked),
        )
        if status:
            raise _error(status)
        return out

    def expand(self, ids: torch.Tensor, operands: Operands) -> torch.Tensor:
        """Return the values of the rows that int64 `ids` name, as rotated inputs meet them."""
        out = ids.new_empty((*ids.shape, self.columns), dtype=self.dtype)
        head = self._layout, ids.data_ptr(), out.data_ptr(), ids.numel()
        if status := self.library.expand(*head, *_last_arguments(operands)):
            raise _error(status)
        return out

    def _multiply_expanded(
        self, x: torch.Tensor, operands: Operands, bias: torch.Tensor | None, out: torch.Tensor
    ) -> torch.Tensor:
        if self._rotates:
            plain, x = x, torch.empty_like(x)
            threads = torch.get_num_threads()
            self.library.rotate(self._layout, plain.data_ptr(), x.data_ptr(), len(x), threads)
        step = max(_EXPANDED_WEIGHTS // self.columns // 64, 1) * 64
        ids = torch.arange(self.rows, device=x.device)
        for start in range(0, self.rows, step):
            block = slice(start, start + step)
            dense = self.expand(ids[block], operands)
            out[:, block] = functional.linear(x, dense, None if bias is None else bias[block])
        return out


_EXPANDED = int(Variant.EXPANDED)


def _declare(function: "ctypes._NamedFuncPointer", *types: type) -> "ctypes._NamedFuncPointer":
    function.argtypes = types
    return function


def _last_arguments(operands: Operands) -> tuple[int | None, ...]:
    zeros = operands[2].data_ptr() if len(operands) > 2 else None
    return torch.get_num_threads(), operands[0].data_ptr(), operands[1].data_ptr(), zeros


def _error(status: int) -> Exception:
    if status == 1:
        return MemoryError("no memory left for the inputs of a quantized matmul")
    return IndexError("an id is out of range for this weight")
