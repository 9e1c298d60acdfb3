"""NVIDIA ModelOpt's layouts: FP4, and FP8 in any blocks. A model may mix them."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from vllm_ext_ascend.errors import InputError
from vllm_ext_ascend.files.shards import Header
from vllm_ext_ascend.weights import floats
from vllm_ext_ascend.weights.layout import REQUANTIZE, Headers, Layout, StoredModule, is_listed

if TYPE_CHECKING:
    import torch

_BLOCK, _MICRO = (128, 128), (1, 32)
# The bits of each `quant_algo`, and the rows and columns that share a scale.
_FORMS: dict[str, tuple[int, tuple[int, int] | None]] = {
    **dict.fromkeys(("NVFP4", "W4A16_NVFP4"), (4, (1, 16))),
    **dict.fromkeys(("MXFP4", "W4A8_MXFP4_FP8"), (4, _MICRO)),
    **dict.fromkeys(("FP8", "W8A16_FP8", "FP8_PER_CHANNEL_PER_TOKEN"), (8, None)),
    **dict.fromkeys(("FP8_PB_WO", "FP8_PB_REAL", "FP8_BLOCK_SCALES"), (8, _BLOCK)),
    "MXFP8": (8, _MICRO),
}
ALGORITHMS = (*_FORMS, "MIXED_PRECISION")


def algorithm(config: Mapping[str, Any]) -> str:
    """`hf_quant_config.json` has it one level further down than `config.json`."""
    return str((config.get("quantization") or config).get("quant_algo")).upper()


class ModelOpt(Layout):
    method = "modelopt"
    stock_names = ("modelopt", "modelopt_fp4", "modelopt_mixed", "modelopt_mxfp8")

    def __init__(self, config: Mapping[str, Any]) -> None:
        if (name := algorithm(config)) not in ALGORITHMS:
            raise InputError(
                f"quantization_config has the quant_algo {name}, but only {', '.join(ALGORITHMS)} "
                f"are read; {REQUANTIZE}"
            )
        level = config.get("quantization") or config
        self._algorithm, self._layers = name, level.get("quantized_layers") or {}
        self._dense = tuple(level.get("exclude_modules") or level.get("ignore") or ())

    def marks_module(self, leaf: str, header: Header) -> bool:
        codes = leaf == "weight" and header.dtype in ("U8", "F8_E4M3")
        return codes or leaf in ("weight_scale", "weight_scale_2")

    def read_module(self, name: str, headers: Headers) -> StoredModule:
        """A mixed model's config names its layers in several ways, so the tensors decide."""
        # Experts in FP8 blocks may keep the name that the `fp8` layout gives their scales.
        leaf = "weight_scale_inv" if f"{name}.weight_scale_inv" in headers else "weight_scale"
        scales = headers.get(f"{name}.{leaf}", Header("", ()))
        exponents = scales.dtype in ("U8", "F8_E8M0")
        if headers.get(f"{name}.weight", Header("U8", ())).dtype == "U8":
            microscaled = exponents and "NVFP4" not in self._algorithm
            return floats.read_fp4(
                name, headers, "weight", None if microscaled else "weight_scale_2"
            )
        rows, shape = headers[f"{name}.weight"].shape[:1], scales.shape
        blocks = len(shape) > 1 and shape not in ((*rows, 1), (1, 1))
        block = _MICRO if exponents else _BLOCK if blocks else None
        return floats.read_fp8(name, headers, leaf, block)

    def expect(self, name: str, rows: int, columns: int) -> StoredModule | None:
        names = (name, name.rsplit(".", 2)[0])  # Experts are named as a whole.
        own = next((algorithm(self._layers[each]) for each in names if each in self._layers), None)
        form = None if is_listed(name, self._dense) else _FORMS.get(own or self._algorithm)
        return form and floats.expected(name, rows, columns, *form)

    def decode(self, module: StoredModule, leaf: str, tensor: "torch.Tensor") -> "torch.Tensor":
        return floats.decode(module, leaf, tensor)
