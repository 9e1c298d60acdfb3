"""The `fp8` layout: e4m3 codes with a scale for each block, each row or the whole tensor."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from vllm_ext_ascend.files.shards import Header
from vllm_ext_ascend.weights import floats
from vllm_ext_ascend.weights.layout import Headers, Layout, StoredModule

if TYPE_CHECKING:
    import torch

_SCALES = ("weight_scale_inv", "weight_scale")  # Both multiply the codes.


class Fp8(Layout):
    method = "fp8"

    def __init__(self, config: Mapping[str, Any]) -> None:
        size = config.get("weight_block_size")
        self._block = floats.block_size("quantization_config's weight_block_size", size)

    def marks_module(self, leaf: str, header: Header) -> bool:
        return leaf in _SCALES or (leaf == "weight" and header.dtype.startswith("F8"))

    def read_module(self, name: str, headers: Headers) -> StoredModule:
        usual, other = _SCALES if self._block else _SCALES[::-1]
        scale = other if f"{name}.{other}" in headers else usual
        return floats.read_fp8(name, headers, scale, self._block)

    def decode(self, module: StoredModule, leaf: str, tensor: "torch.Tensor") -> "torch.Tensor":
        return floats.decode(module, leaf, tensor)
