"""Modules of FP8 and FP4 codes, which `fp8`, ModelOpt and compressed-tensors store much alike."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from vllm_ext_ascend.errors import InputError
from vllm_ext_ascend.files.shards import FLOATS
from vllm_ext_ascend.weights.layout import REDO, Headers, Role, StoredModule, need, unused
from vllm_ext_ascend.weights.scheme import GROUPS, Scheme

if TYPE_CHECKING:
    import torch

_EXPONENTS = ("U8", "F8_E8M0")
# Scales that are stored in one byte are held in 16 bits, exactly.
_HELD = {"F8_E4M3": "F16", **dict.fromkeys(_EXPONENTS, "BF16")}


def block_size(source: str, value: object) -> tuple[int, int] | None:
    """Read the rows and columns that share a scale. `source` names their place in the config."""
    if value is None:
        return None
    if isinstance(value, Sequence) and [type(n) is int and n > 0 for n in value] == [True, True]:
        return value[0], value[1]
    raise InputError(f"{source} is {value!r}, not two sizes such as [128, 128]; {REDO}")


def read_fp8(
    name: str, headers: Headers, scale: str, block: tuple[int, int] | None
) -> StoredModule:
    """With no `block`, the leaf `scale` has one scale for the tensor or one for each row."""
    rows, columns = need(headers, f"{name}.weight", ["F8_E4M3"]).shape
    why = f"an FP8 matrix of {rows} × {columns}"
    shapes: list[tuple[int, ...]] = [(rows, 1), (rows,), (), (1,), (1, 1)]
    if block:
        why += " in blocks of {} × {}".format(*block)
        down, across = -(-rows // block[0]), -(-columns // block[1])
        shapes = [(down, across), (down, 1, across, 1)]  # ModelOpt writes the second.
    scales = need(headers, f"{name}.{scale}", [*FLOATS, *_EXPONENTS], *shapes, why=why)
    block_rows = block[0] if block else rows // math.prod(scales.shape)
    return StoredModule(
        *(name, _fp8_scheme(columns, block), rows, columns),
        *(_HELD.get(scales.dtype, scales.dtype), f"{name}.bias" in headers),
        {"weight": Role.CODES, scale: Role.SCALES, **unused(name, headers)},
        *(block and block[1], block_rows),
    )


def _fp8_scheme(columns: int, block: tuple[int, int] | None) -> Scheme:
    group = math.gcd(block[1], columns, GROUPS[-1]) if block and block[1] < columns else None
    return Scheme(8, group, floating=True)


def expected(
    name: str, rows: int, columns: int, bits: int, block: tuple[int, int] | None
) -> StoredModule:
    """For `Layout.expect`."""
    scheme = replace(_fp8_scheme(columns, block), bits=bits)
    leaves = {"weight": Role.CODES, "weight_scale": Role.SCALES}
    rows_and_group = (block[1], block[0]) if block else (None, 1)
    return StoredModule(name, scheme, rows, columns, "F16", False, leaves, *rows_and_group)


def read_fp4(
    name: str, headers: Headers, codes: str, factor: str | None, dtype: str = "U8"
) -> StoredModule:
    """NVFP4 has e4m3 scales for groups of 16, and a `factor`. MXFP4 has exponents for 32."""
    rows, pairs = need(headers, f"{name}.{codes}", [dtype]).shape
    columns, group, dtypes = 2 * pairs, 16 if factor else 32, ["F8_E4M3"] if factor else _EXPONENTS
    why = f"an FP4 matrix of {rows} × {columns} in groups of {group}"
    scales = need(headers, f"{name}.weight_scale", dtypes, (rows, -(-columns // group)), why=why)
    leaves = {codes: Role.CODES, "weight_scale": Role.SCALES, **unused(name, headers)}
    if factor:
        need(headers, f"{name}.{factor}", FLOATS, (), (1,), why=why)
        leaves[factor] = Role.FACTOR
    scheme, bias = Scheme(4, math.gcd(group, columns), floating=True), f"{name}.bias" in headers
    return StoredModule(name, scheme, rows, columns, _HELD[scales.dtype], bias, leaves, group)


def decode(module: StoredModule, leaf: str, tensor: "torch.Tensor") -> "torch.Tensor":
    """It runs on the host, since most NPUs have no FP8."""
    import torch

    role = module.leaves[leaf]
    if role is Role.CODES:
        return tensor.view(torch.uint8)
    if role is Role.FACTOR:
        return tensor.float().reshape(1, 1).expand(module.rows, 1)
    if tensor.dtype == torch.float8_e4m3fn:
        tensor = tensor.half()
    elif tensor.element_size() == 1:
        tensor = tensor.view(torch.float8_e8m0fnu).bfloat16()
    return tensor.flatten(1) if tensor.ndim > 1 else tensor.reshape(-1, 1)
