"""The `mxfp4` layout of gpt-oss, whose routed experts alone are quantized. `stacks` splits them."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from vllm_ext_ascend.files.shards import Header
from vllm_ext_ascend.weights import floats
from vllm_ext_ascend.weights.layout import Headers, Layout, StoredModule

if TYPE_CHECKING:
    import torch


class Mxfp4(Layout):
    method = "mxfp4"
    stock_names = ("mxfp4", "gpt_oss_mxfp4")

    def __init__(self, config: Mapping[str, Any]) -> None:
        """The format has no options."""

    def marks_module(self, leaf: str, header: Header) -> bool:
        return leaf == "weight_scale" or (leaf == "weight" and header.dtype == "U8")

    def read_module(self, name: str, headers: Headers) -> StoredModule:
        return floats.read_fp4(name, headers, "weight", None)

    def expect(self, name: str, rows: int, columns: int) -> StoredModule | None:
        return floats.expected(name, rows, columns, 4, (1, 32)) if ".experts." in name else None

    def decode(self, module: StoredModule, leaf: str, tensor: "torch.Tensor") -> "torch.Tensor":
        return floats.decode(module, leaf, tensor)
