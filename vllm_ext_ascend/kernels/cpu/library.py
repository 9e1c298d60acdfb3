"""The functions of `csrc/matmul.cpp`, on contiguous tensors."""

import contextlib
import ctypes
import enum
import functools
import math
import struct
from collections.abc import Iterator, Sequence
from ctypes import c_char_p, c_int, c_int64, c_void_p

import torch

from vllm_ext_ascend.kernels.base import Matmul, Operands
from vllm_ext_ascend.kernels.cpu.build import NATIVE, build
from vllm_ext_ascend.weights.scheme import Inputs

_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_EXPANDED_WEIGHTS = 2**21


class Variant(enum.IntEnum):
    """The ways to multiply. `EXPANDED` decodes blocks of rows for torch's own matmul."""

    STREAM_FP32 = 0
    STREAM_BF16 = 1
    DIRECT_FP32 = 2
    DIRECT_BF16 = 3
    DIRECT_INT16 = 4
    DIRECT_INT8 = 5
    PANEL_FP32 = 6
    PANEL_BF16 = 7
    PANEL_INT8 = 8
    AMX_BF16 = 9
    AMX_INT8 = 10
    EXPANDED = 11

    @property
    def rounds_inputs(self) -> bool:
        return self.name.endswith("INT8")

    def __str__(self) -> str:
        return self.name.lower().replace("_", " ")


class Library:
    def __init__(self, target: Sequence[str]) -> None:
        self.name, native = build(target)
        self.has_variant = _declare(native.has_variant, c_char_p, c_int)
        self.strip_rows, self.strip_columns = native.strip_rows(), native.strip_columns()
        head: list[type] = [c_char_p, c_void_p, c_void_p, c_int64]
        tail: list[type] = [c_int, c_void_p, c_void_p, c_void_p]
        self.multiply = _declare(native.multiply, *head, c_void_p, c_int, *tail)
        routing = (c_void_p, c_int64, c_int64, c_char_p, c_int64)
        self.multiply_experts = _declare(native.multiply_experts, *head, *routing, *tail)
        self.expand = _declare(native.expand, c_char_p, c_int64, c_int64, c_void_p, *tail)
        self.lay_out = _declare(native.lay_out, c_char_p, c_int64, *[c_void_p] * 3, *tail)
        self.rotate = _declare(native.rotate, *head, c_int)
        self.add_kernel = _declare(native.add_kernel, c_int64, c_char_p, c_int, c_char_p, c_int64)
        self.set_torch_functions = native.set_torch_functions
        self.call_operator = native.call_operator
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
    """A library's functions for one matmul. They trust the shapes and dtypes that they get.

    Their operands are in strips, as `lay_out` returns them, or else a `QuantizedWeight`'s tensors.
    """

    def __init__(self, library: Library, matmul: Matmul, in_strips: bool) -> None:
        self.library, self.rows, self.columns = library, matmul.rows, matmul.columns
        self.dtype, self._scheme = matmul.dtype, matmul.scheme
        scheme = matmul.scheme
        self.layout = struct.pack(  # `Layout` in job.h.
            "9q",
            2 * scheme.floating + scheme.bits // 8,
            *(matmul.rows, matmul.columns, scheme.groups(matmul.columns)),
            *(_DTYPES.index(matmul.dtype), _DTYPES.index(matmul.scale_dtype)),
            *(scheme.rotation or 0, scheme.zero_points, in_strips),
        )
        self.variants = [
            variant
            for variant in Variant
            if (variant is Variant.EXPANDED or library.has_variant(self.layout, variant))
            and not (variant.rounds_inputs and scheme.inputs is Inputs.FLOAT)
        ]

    def lay_out(self, stored: Operands) -> Operands:
        """Copy a weight, or stacked ones, into strips. See `csrc/strip.h`."""
        library, stored = self.library, [tensor.contiguous() for tensor in stored]
        *outer, _, groups = stored[1].shape
        strips = -(-self.rows // library.strip_rows)
        columns = self.columns + -self.columns % library.strip_columns
        widths = columns * self._scheme.bits // 8, groups, groups
        laid = [
            tensor.new_empty((*outer, strips, width, library.strip_rows))
            for tensor, width in zip(stored, widths, strict=False)
        ]
        library.lay_out(
            *(self.layout, math.prod(outer), *_addresses(laid)),
            *(torch.get_num_threads(), *_addresses(stored)),
        )
        return laid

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
            self.layout,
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
            *(self.layout, x.data_ptr(), out.data_ptr(), tokens * picks, ids.data_ptr()),
            *(picks if x.ndim == 2 else 1, stacked[0].shape[0], variants, len(variants) - 1),
            *(torch.get_num_threads(), *_addresses(stacked)),
        )
        if status:
            raise _error(status)
        return out

    def _multiply_expanded(
        self, x: torch.Tensor, operands: Operands, bias: torch.Tensor | None, out: torch.Tensor
    ) -> torch.Tensor:
        library, threads = self.library, torch.get_num_threads()
        if self._scheme.rotation:
            plain, x = x, torch.empty_like(x)
            library.rotate(self.layout, plain.data_ptr(), x.data_ptr(), len(x), threads)
        step = max(_EXPANDED_WEIGHTS // self.columns // library.strip_rows, 1) * library.strip_rows
        for start in range(0, self.rows, step):
            block, count = slice(start, start + step), min(step, self.rows - start)
            dense = x.new_empty(self.columns, count + -count % library.strip_rows)
            head = self.layout, start, dense.shape[1], dense.data_ptr(), threads
            if status := library.expand(*head, *_addresses(operands)):
                raise _error(status)
            dense = dense[:, :count]
            out[:, block] = x @ dense if bias is None else torch.addmm(bias[block], x, dense)
        return out


_EXPANDED = int(Variant.EXPANDED)


def _declare(function: "ctypes._NamedFuncPointer", *types: type) -> "ctypes._NamedFuncPointer":
    function.argtypes = types
    return function


def _addresses(operands: Operands) -> tuple[int, int, int | None]:
    zeros = operands[2].data_ptr() if len(operands) > 2 else None
    return operands[0].data_ptr(), operands[1].data_ptr(), zeros


def _error(status: int) -> Exception:
    if status == 1:
        return MemoryError("no memory left for the inputs of a quantized matmul")
    return IndexError("an id is out of range for this weight")
