"""The `fp8_int4` layout. Its tensor headers, not its names, say what each module is."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from vllm_ext_ascend.constants import GROUP_SIZE, METHOD
from vllm_ext_ascend.errors import InputError
from vllm_ext_ascend.files.shards import Header
from vllm_ext_ascend.weights.layout import REDO, Headers, Layout, Role, StoredModule, need
from vllm_ext_ascend.weights.scheme import FP8, Scheme

if TYPE_CHECKING:
    import torch

FORMAT_VERSION = 1
QUANTIZATION_CONFIG = {
    "quant_method": METHOD,
    "format_version": FORMAT_VERSION,
    "group_size": GROUP_SIZE,
}
INT4 = Scheme(4, GROUP_SIZE)
_LEAVES = {"weight": Role.CODES, "weight_scale": Role.SCALES}


class Fp8Int4(Layout):
    method = METHOD

    def __init__(self, config: Mapping[str, Any]) -> None:
        version = config.get("format_version", FORMAT_VERSION)
        if version != FORMAT_VERSION:
            raise InputError(
                f"quantization_config has format_version {version!r}, but this release reads "
                f"{FORMAT_VERSION}; upgrade vllm-ext-ascend"
            )
        if (size := config.get("group_size", GROUP_SIZE)) != GROUP_SIZE:
            raise InputError(
                f"quantization_config has group_size {size!r}, but {METHOD} has groups of "
                f"{GROUP_SIZE}; {REDO}"
            )

    def marks_module(self, leaf: str, header: Header) -> bool:
        return is_compressed(f".{leaf}", header)

    def read_module(self, name: str, headers: Headers) -> StoredModule:
        codes = need(headers, f"{name}.weight", ["U8", "F8_E4M3"], why=f"{name}.weight_scale")
        (rows, columns), scheme = codes.shape, FP8
        shapes: list[tuple[int, ...]] = [(rows, 1)]
        if codes.dtype == "U8":
            scheme, columns = INT4, 2 * columns
            shapes = [(rows, columns // GROUP_SIZE)]
            found = headers.get(f"{name}.weight_scale", Header("", ())).shape
            if len(found) == 2 and found[0] == rows and 0 != found[1] != columns / GROUP_SIZE:
                raise InputError(
                    f"{name}.weight_scale has {found[1]} scales for the {columns} columns of "
                    f"{name}.weight, a group size of {columns / found[1]:g}, not {GROUP_SIZE}; "
                    f"{REDO}"
                )
        elif not name.endswith("embed_tokens"):
            shapes.insert(0, ())
        need(headers, f"{name}.weight_scale", ["BF16"], *shapes, why=f"{name}.weight, {codes},")
        return StoredModule(name, scheme, rows, columns, "BF16", f"{name}.bias" in headers, _LEAVES)

    def decode(self, module: StoredModule, leaf: str, tensor: "torch.Tensor") -> "torch.Tensor":
        import torch

        if tensor.dtype == torch.float8_e4m3fn:
            return tensor.view(torch.uint8)
        # One scale a row lets fused projections keep their own.
        return tensor if tensor.ndim else tensor.expand(module.rows, 1)


def is_compressed(name: str, header: Header) -> bool:
    return name.endswith(".weight_scale") or (
        name.endswith(".weight") and (header.dtype == "U8" or header.dtype.startswith("F8"))
    )


def declared_quantization(config: Mapping[str, Any]) -> Mapping[str, Any] | None:
    """Return the `quantization_config` of a `config.json`, from either level."""
    text = config.get("text_config") or {}
    keys = ("quantization_config", "compression_config")  # Early compressed-tensors wrote the last.
    return next((level[key] for key in keys for level in (config, text) if level.get(key)), None)
