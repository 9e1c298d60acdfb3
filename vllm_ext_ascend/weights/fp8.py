"""The `fp8` layout: e4m3 codes with a scale for each block, each row or the whole tensor."""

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
        self._dense = tuple(
            config.get("modules_to_not_convert") or config.get("ignored_layers") or ()
        )

    def marks_module(self, leaf: str, header: Header) -> bool:
        return leaf in _SCALES or (leaf == "weight" and header.dtype.startswith("F8"))

    def read_module(self, name: str, headers: Headers) -> StoredModule:
        usual, other = _SCALES if self._block else _SCALES[::-1]
        scale = other if f"{name}.{other}" in headers else usual
        return floats.read_fp8(name, headers, scale, self._block)

    def expect(self, name: str, rows: int, columns: int) -> StoredModule | None:
        dense = is_listed(name, self._dense)
        return None if dense else floats.expected(name, rows, columns, 8, self._block)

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
