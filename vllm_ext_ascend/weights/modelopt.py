"""NVIDIA ModelOpt's layouts: NVFP4, and FP8 for a tensor or each row. A model may mix them."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from vllm_ext_ascend.errors import InputError
from vllm_ext_ascend.files.shards import Header
from vllm_ext_ascend.weights import floats
from vllm_ext_ascend.weights.layout import REQUANTIZE, Headers, Layout, StoredModule

if TYPE_CHECKING:
    import torch

ALGORITHMS = ("NVFP4", "W4A16_NVFP4", "FP8", "FP8_PER_CHANNEL_PER_TOKEN", "MIXED_PRECISION")


def algorithm(config: Mapping[str, Any]) -> str:
    """`hf_quant_config.json` has it one level further down than `config.json`."""
    return str((config.get("quantization") or config).get("quant_algo")).upper()


class ModelOpt(Layout):
    method = "modelopt"

    def __init__(self, config: Mapping[str, Any]) -> None:
        if (name := algorithm(config)) not in ALGORITHMS:
            raise InputError(
                f"quantization_config has the quant_algo {name}, but only {', '.join(ALGORITHMS)} "
                f"are read; {REQUANTIZE}"
            )

    def marks_module(self, leaf: str, header: Header) -> bool:
        codes = leaf == "weight" and header.dtype in ("U8", "F8_E4M3")
        return codes or leaf in ("weight_scale", "weight_scale_2")

    def read_module(self, name: str, headers: Headers) -> StoredModule:
        if headers.get(f"{name}.weight", Header("U8", ())).dtype == "U8":
            return floats.read_fp4(name, headers, "weight", "weight_scale_2")
        return floats.read_fp8(name, headers, "weight_scale", None)

    def decode(self, module: StoredModule, leaf: str, tensor: "torch.Tensor") -> "torch.Tensor":
        return floats.decode(module, leaf, tensor)
