"""Give each vLLM layer the method that the checkpoint's tensor headers call for."""

import hashlib
from pathlib import Path
from typing import Any

import torch
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization.base_config import (
    QuantizationConfig,
    QuantizeMethodBase,
)
from vllm.transformers_utils.config import get_safetensors_params_metadata

from vllm_ext_ascend import __version__
from vllm_ext_ascend.constants import METHOD
from vllm_ext_ascend.errors import InputError
from vllm_ext_ascend.files.shards import Checkpoint, Header
from vllm_ext_ascend.layers.ascend import dense_method, on_ascend
from vllm_ext_ascend.layers.linear import Fp8Int4LinearMethod
from vllm_ext_ascend.ops import int8
from vllm_ext_ascend.weights.fp8_int4 import Module, check_quantization_config, read_layout

# For model classes that fuse these without declaring it.
_USUAL_FUSIONS = {
    "qkv_proj": ["q_proj", "k_proj", "v_proj"],
    "gate_up_proj": ["gate_proj", "up_proj"],
}


class Fp8Int4Config(QuantizationConfig):
    # vllm-ascend's Mooncake connector reads these from any quantization config.
    enable_fa_quant = False
    enable_c8_quant = False

    def __init__(self) -> None:
        super().__init__()
        self._by_weight_name: dict[str, Module] = {}
        # Read once in the front end, so that all workers agree.
        self._as_int8 = int8.requested()
        if self._as_int8 and not on_ascend():
            raise InputError(f"{int8.VARIABLE} is for Ascend NPUs only; unset it")

    def get_name(self) -> str:
        return METHOD

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16, torch.float32]

    @classmethod
    def get_min_capability(cls) -> int:
        return 70

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Fp8Int4Config":
        check_quantization_config(config)
        return cls()

    def maybe_update_config(
        self, model_name: str, hf_config: Any = None, revision: str | None = None
    ) -> None:
        modules = read_layout(_read_headers(model_name, revision))
        self._by_weight_name = {f"{name}.weight": module for name, module in modules.items()}
        if hf_config is not None:
            # vLLM's compile cache hashes hf_config, but neither the layout nor this plugin.
            layout = repr((__version__, self._as_int8, sorted(modules.items())))
            hf_config.ext_ascend_layout = hashlib.sha256(layout.encode()).hexdigest()

    def apply_vllm_mapper(self, hf_to_vllm_mapper: Any) -> None:
        # Earlier names stay valid, since nested models and drafters each bring a mapper.
        self._by_weight_name |= hf_to_vllm_mapper.apply_dict(self._by_weight_name)

    def find(self, name: str) -> Module | None:
        """Return the compressed module that vLLM calls `name`."""
        # A checkpoint of the bare backbone lacks the first part of the name.
        names = (name, name.removeprefix("model."), name.removeprefix("transformer."))
        return next(filter(None, (self._by_weight_name.get(f"{n}.weight") for n in names)), None)

    def find_parts(self, name: str) -> list[Module]:
        """Return the compressed modules that fill a layer, which may fuse several."""
        if whole := self.find(name):
            return [whole]
        parent, dot, leaf = name.rpartition(".")
        leaves = (_USUAL_FUSIONS | self.packed_modules_mapping).get(leaf, [])
        found = {parent + dot + part: self.find(parent + dot + part) for part in leaves}
        parts = [part for part in found.values() if part]
        for part_name, part in found.items():
            if parts and (part is None or part.kind is not parts[0].kind):
                raise InputError(
                    f"{part_name}.weight is missing or is not an {parts[0].kind.value} like "
                    f"{parts[0].name}.weight, with which vLLM fuses it; quantize or keep both"
                )
        return parts

    def get_quant_method(
        self, layer: torch.nn.Module, prefix: str, **ascend_options: Any
    ) -> QuantizeMethodBase | None:
        linear = isinstance(layer, LinearBase)
        if linear and (parts := self.find_parts(prefix)):
            if on_ascend() and prefix.endswith(".kv_b_proj"):
                raise InputError(
                    f"{parts[0].name}.weight is quantized, but Ascend's MLA attention needs it "
                    "dense; quantize the model again, which keeps it"
                )
            return Fp8Int4LinearMethod(parts, self._as_int8)
        if on_ascend():
            return dense_method(layer, **ascend_options)
        return UnquantizedLinearMethod() if linear else None


def _read_headers(model: str, revision: str | None) -> dict[str, Header]:
    if Path(model).is_dir():
        return Checkpoint(model).headers()
    # Headers alone: where the weights are downloaded to is vLLM's business.
    remote = get_safetensors_params_metadata(model, revision=revision)
    if not remote:
        raise InputError(f"cannot read the tensor headers of {model}; serve it from a folder")
    return {name: Header(info["dtype"], tuple(info["shape"])) for name, info in remote.items()}
