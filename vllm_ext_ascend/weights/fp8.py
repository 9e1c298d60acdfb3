"""The `fp8` layout: e4m3 codes with a scale for each block, each row or the whole tensor.

DeepSeek-V4 declares it too, but its routed experts may be MXFP4, with two codes in each int8.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar

from vllm_ext_ascend.files.shards import Header
from vllm_ext_ascend.weights import floats
from vllm_ext_ascend.weights.layout import Headers, Layout, StoredModule, is_listed

if TYPE_CHECKING:
    import torch

_SCALES = ("weight_scale_inv", "weight_scale")  # Both multiply the codes.


class Fp8(Layout):
    method = "fp8"
    stock_names: ClassVar[tuple[str, ...]] = ("fp8",)

    def __init__(self, config: Mapping[str, Any]) -> None:
        size = config.get("weight_block_size")
        self._block = floats.block_size("quantization_config's weight_block_size", size)
        self._fp4_experts = config.get("expert_dtype") == "fp4"
        self._dense = tuple(
            config.get("modules_to_not_convert") or config.get("ignored_layers") or ()
        )

    def marks_module(self, leaf: str, header: Header) -> bool:
        return leaf in _SCALES or (leaf == "weight" and header.dtype.startswith("F8"))

    def read_module(self, name: str, headers: Headers) -> StoredModule:
        if (codes := headers.get(f"{name}.weight")) and codes.dtype == "I8" and _is_expert(name):
            return floats.read_fp4(name, headers, "weight", None, codes.dtype)
        usual, other = _SCALES if self._block else _SCALES[::-1]
        scale = other if f"{name}.{other}" in headers else usual
        return floats.read_fp8(name, headers, scale, self._block)

    def expect(self, name: str, rows: int, columns: int) -> StoredModule | None:
        if is_listed(name, self._dense):
            return None
        bits, block = (4, (1, 32)) if self._fp4_experts and _is_expert(name) else (8, self._block)
        return floats.expected(name, rows, columns, bits, block)

    def decode(self, module: StoredModule, leaf: str, tensor: "torch.Tensor") -> "torch.Tensor":
        return floats.decode(module, leaf, tensor)


class Mxfp8(Fp8):
    """The same tensors, with an exponent for 32 columns."""

    method = "mxfp8"
    stock_names = ("mxfp8", "modelopt_mxfp8")

    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__(
            {**config, "weight_block_size": config.get("weight_block_size") or [1, 32]}
        )


def _is_expert(name: str) -> bool:
    return ".experts." in name
