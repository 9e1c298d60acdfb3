"""Which modules of an `fp8_int4` checkpoint are compressed, read from its tensor headers."""

import enum
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from vllm_ext_ascend.constants import GROUP_SIZE, METHOD
from vllm_ext_ascend.errors import InputError
from vllm_ext_ascend.files.shards import Header

FORMAT_VERSION = 1
QUANTIZATION_CONFIG = {
    "quant_method": METHOD,
    "format_version": FORMAT_VERSION,
    "group_size": GROUP_SIZE,
}
_REDO = "restore the checkpoint or quantize the model again"


class Kind(enum.Enum):
    FP8_EMBEDDING = "FP8 embedding"
    FP8 = "FP8 linear"
    INT4 = "int4 linear"


@dataclass(frozen=True)
class Module:
    """A compressed module, under the checkpoint's name for it."""

    name: str
    kind: Kind
    rows: int
    columns: int
    has_bias: bool


def declared_quantization(config: Mapping[str, Any]) -> Mapping[str, Any] | None:
    """Return the `quantization_config` of a `config.json`, from either level."""
    text = config.get("text_config") or {}
    return config.get("quantization_config") or text.get("quantization_config")


def check_quantization_config(config: Mapping[str, Any]) -> None:
    version = config.get("format_version", FORMAT_VERSION)
    if version != FORMAT_VERSION:
        raise InputError(
            f"quantization_config has format_version {version!r}, but this release reads "
            f"{FORMAT_VERSION}; upgrade vllm-ext-ascend"
        )
    if (size := config.get("group_size", GROUP_SIZE)) != GROUP_SIZE:
        raise InputError(
            f"quantization_config has group_size {size!r}, but {METHOD} has groups of "
            f"{GROUP_SIZE}; {_REDO}"
        )


def read_layout(headers: Mapping[str, Header]) -> dict[str, Module]:
    """Return the compressed modules by name, having checked each one's tensors."""
    names = [name.rpartition(".")[0] for name, h in headers.items() if is_compressed(name, h)]
    modules = {name: _read_module(name, headers) for name in dict.fromkeys(names)}
    if not modules:
        raise InputError(
            f"the checkpoint has no {METHOD} tensors; make them with `vllm-ext-ascend quantize`"
        )
    return modules


def is_compressed(name: str, header: Header) -> bool:
    return name.endswith(".weight_scale") or (
        name.endswith(".weight") and (header.dtype == "U8" or header.dtype.startswith("F8"))
    )


def _read_module(name: str, headers: Mapping[str, Header]) -> Module:
    weight, scale, bias = (headers.get(f"{name}.{p}") for p in ("weight", "weight_scale", "bias"))
    if weight is None or scale is None:
        missing = "weight" if weight is None else "weight_scale"
        raise InputError(f"{name}.{missing} is missing; {_REDO}")
    if weight.dtype not in ("U8", "F8_E4M3") or len(weight.shape) != 2 or 0 in weight.shape:
        raise InputError(
            f"{name}.weight is {weight}, but {name}.weight_scale needs a U8 or F8_E4M3 matrix; "
            f"{_REDO}"
        )
    rows, columns = weight.shape
    shape: tuple[int, ...]
    if weight.dtype == "U8":
        kind, columns = Kind.INT4, 2 * columns
        shape = (rows, columns // GROUP_SIZE)
        groups = scale.shape[1] if len(scale.shape) == 2 and scale.shape[0] == rows else 0
        if groups and columns != groups * GROUP_SIZE:
            raise InputError(
                f"{name}.weight_scale has {groups} scales for the {columns} columns of "
                f"{name}.weight, a group size of {columns / groups:g}, not {GROUP_SIZE}; {_REDO}"
            )
    elif scale.shape == (rows, 1) or name.endswith("embed_tokens"):
        kind, shape = Kind.FP8_EMBEDDING, (rows, 1)
    else:
        kind, shape = Kind.FP8, ()
    if scale != Header("BF16", shape):
        raise InputError(
            f"{name}.weight_scale is {scale}, but {name}.weight, an {kind.value} of {weight}, "
            f"needs BF16 {shape}; {_REDO}"
        )
    if bias is not None and bias.shape != (rows,):
        raise InputError(f"{name}.bias is {bias}, but {name}.weight has {rows} rows; {_REDO}")
    return Module(name, kind, rows, columns, bias is not None)
