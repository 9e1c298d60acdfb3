"""Experts that a checkpoint stores as quantized stacks, seen as one module for each matrix.

Qwen3-VL stores each stack of block FP8 with its matrices transposed, and Transformers does not.
gpt-oss stores stacks of MXFP4 with biases. Its gate and up rows alternate, so they stay one module.
DeepSeek-V4's `scale` is seen as `weight_scale`, which is what its loaders in vLLM call it.
"""

import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from vllm_ext_ascend.errors import InputError
from vllm_ext_ascend.files.shards import Header
from vllm_ext_ascend.weights.layout import REDO, Headers

if TYPE_CHECKING:
    import torch

STACK = re.compile(
    r"(.*\.experts)\.(gate_up_proj|down_proj)(|_scale_inv|_scale|_blocks|_scales|_bias)"
)
_PARTS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
# By a stack's suffix: its modules' leaf, and its number of dimensions.
_FP8 = {"": ("weight", 3), "_scale": ("weight_scale", 3), "_scale_inv": ("weight_scale_inv", 3)}
_MXFP4 = {"_blocks": ("weight", 4), "_scales": ("weight_scale", 3), "_bias": ("bias", 2)}


class _Views(NamedTuple):
    names: list[str]
    shape: tuple[int, ...]
    transposed: bool


class Stacks:
    """`headers` has those of the modules in place of the stacks'. Dense stacks stay as they are."""

    def __init__(self, headers: Headers) -> None:
        self.headers, self._views = dict(headers), dict[str, _Views]()
        self._scales = _bare_scales(headers)
        self.headers |= {usual: self.headers.pop(name) for name, usual in self._scales.items()}
        for name, header in headers.items():
            if (match := STACK.fullmatch(name)) and (views := _views_of(match, headers)):
                self._views[name] = views
                del self.headers[name]
                self.headers |= dict.fromkeys(views.names, Header(header.dtype, views.shape))

    def split(self, name: str, tensor: "torch.Tensor") -> Iterator[tuple[str, "torch.Tensor"]]:
        """Yield a stored tensor, or the views of it that `headers` names."""
        if name not in self._views:
            yield self._scales.get(name, name), tensor
            return
        names, shape, transposed = self._views[name]
        stack = tensor.mT if transposed else tensor
        parts = (part for matrix in stack for part in matrix.chunk(len(names) // len(stack)))
        yield from zip(names, (part.reshape(shape) for part in parts), strict=True)


def _views_of(match: re.Match[str], headers: Headers) -> _Views | None:
    experts, projection, suffix = match.groups()
    codes, header = headers.get(f"{experts}.{projection}"), headers[match[0]]
    parts: tuple[str, ...]
    if suffix in _FP8 and codes and codes.dtype.startswith("F8"):
        (leaf, rank), parts = _FP8[suffix], _PARTS[projection]
        transposed = _is_transposed(experts, headers)
    elif suffix in _MXFP4 and not codes:
        (leaf, rank), parts, transposed = _MXFP4[suffix], (projection,), False
    else:
        return None
    if len(header.shape) != rank or header.shape[1 + transposed] % len(parts):
        raise InputError(f"{match[0]} is {header}, which is no stack of whole blocks; {REDO}")
    count, *sizes = header.shape
    rows, *columns = sizes[::-1] if transposed else sizes
    columns = [columns[0] * columns[1]] if rank == 4 else columns
    names = [f"{experts}.{index}.{part}.{leaf}" for index in range(count) for part in parts]
    return _Views(names, (rows // len(parts), *columns), transposed)


def _bare_scales(headers: Headers) -> dict[str, str]:
    modules = (name.removesuffix(".scale") for name in headers if name.endswith(".scale"))
    coded = (name for name in modules if (h := headers.get(f"{name}.weight")) and h.bits == 8)
    return {f"{name}.scale": f"{name}.weight_scale" for name in coded}


def _is_transposed(experts: str, headers: Headers) -> bool:
    up, down = (headers.get(f"{experts}.{leaf}") for leaf in _PARTS)
    if up and down and len(up.shape) == len(down.shape) == 3:
        for transposed in (False, True):
            rows, columns = down.shape[:0:-1] if transposed else down.shape[1:]
            if up.shape[1:] == ((rows, 2 * columns) if transposed else (2 * columns, rows)):
                return transposed
    raise InputError(f"the stacks of {experts} are {up} and {down}, which do not fit; {REDO}")
