"""Experts that a checkpoint stores as stacks of block FP8, seen as one module for each matrix.

Qwen3-VL stores each stack with its matrices transposed, and Transformers does not.
"""

import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

from vllm_ext_ascend.errors import InputError
from vllm_ext_ascend.files.shards import Header
from vllm_ext_ascend.weights.layout import REDO, Headers

if TYPE_CHECKING:
    import torch

_STACK = re.compile(r"(.*\.experts)\.(gate_up_proj|down_proj)(_scale_inv|_scale)?")
_PARTS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}


class Stacks:
    """`headers` has those of the modules in place of the stacks'. Dense stacks stay as they are."""

    def __init__(self, headers: Headers) -> None:
        self.headers, self._transposed = dict(headers), dict[str, bool]()
        for name, header in headers.items():
            match = _STACK.fullmatch(name)
            if not (match and _is_fp8(headers.get(f"{match[1]}.{match[2]}"))):
                continue
            self._transposed[name] = transposed = _is_transposed(match[1], headers)
            parts = len(_PARTS[match[2]])
            if len(header.shape) != 3 or header.shape[1 + transposed] % parts:
                raise InputError(f"{name} is {header}, which is no stack of whole blocks; {REDO}")
            experts, *sizes = self.headers.pop(name).shape
            rows, columns = sizes[::-1] if transposed else sizes
            one = Header(header.dtype, (rows // parts, columns))
            self.headers |= dict.fromkeys(_names(name, experts), one)

    def split(self, name: str, tensor: "torch.Tensor") -> Iterator[tuple[str, "torch.Tensor"]]:
        """Yield a stored tensor, or the views of it that `headers` names."""
        if name not in self._transposed:
            yield name, tensor
            return
        names, stack = _names(name, len(tensor)), tensor.mT if self._transposed[name] else tensor
        views = (view for matrix in stack for view in matrix.chunk(len(names) // len(stack)))
        yield from zip(names, views, strict=True)


def _is_fp8(header: Header | None) -> bool:
    return header is not None and header.dtype.startswith("F8")


def _is_transposed(experts: str, headers: Headers) -> bool:
    up, down = (headers.get(f"{experts}.{leaf}") for leaf in _PARTS)
    if up and down and len(up.shape) == len(down.shape) == 3:
        for transposed in (False, True):
            rows, columns = down.shape[:0:-1] if transposed else down.shape[1:]
            if up.shape[1:] == ((rows, 2 * columns) if transposed else (2 * columns, rows)):
                return transposed
    raise InputError(f"the stacks of {experts} are {up} and {down}, which do not fit; {REDO}")


def _names(stack: str, experts: int) -> list[str]:
    match = _STACK.fullmatch(stack)
    assert match
    leaf = f"weight{match[3] or ''}"
    return [f"{match[1]}.{e}.{part}.{leaf}" for e in range(experts) for part in _PARTS[match[2]]]
