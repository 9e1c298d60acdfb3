"""Give each vLLM layer the method that the checkpoint's tensor headers call for.

vLLM imports this in the middle of its own layers, so those are imported only when needed.
"""

import hashlib
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from vllm.model_executor.layers.quantization import register_quantization_config
from vllm.model_executor.layers.quantization.base_config import (
    QuantizationConfig,
    QuantizeMethodBase,
)
from vllm.platforms import current_platform

from vllm_ext_ascend import settings
from vllm_ext_ascend.constants import LOADER, METHOD
from vllm_ext_ascend.errors import InputError
from vllm_ext_ascend.files.shards import Checkpoint, Header
from vllm_ext_ascend.layers.inventory import Inventory
from vllm_ext_ascend.planning.chips import ASCEND
from vllm_ext_ascend.planning.options import Options, asked_int8, requested_int8
from vllm_ext_ascend.weights.layout import Layout
from vllm_ext_ascend.weights.layouts import layout_of, method_of


@register_quantization_config(LOADER)
class ExtAscendConfig(QuantizationConfig):
    # vllm-ascend's Mooncake connector reads these from any quantization config.
    enable_fa_quant = False
    enable_c8_quant = False
    inventory: Inventory

    def __init__(self, layout: Layout | None = None) -> None:
        super().__init__()
        self.layout = layout  # None for a dense checkpoint.
        self.options = Options(this_chip(), int8_on=asked_int8(layout))

    def get_name(self) -> str:
        return LOADER

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16, torch.float32]

    @classmethod
    def get_min_capability(cls) -> int:
        return 70

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    @staticmethod
    def get_checkpoint_weight_mapper() -> Any:
        """Unlike vLLM's, it keeps `g_idx`."""
        from vllm.model_executor.models.utils import WeightsMapper

        return WeightsMapper()

    @classmethod
    def override_quantization_method(
        cls, hf_quant_cfg: dict[str, Any], user_quant: str | None, hf_config: Any = None
    ) -> str | None:
        if user_quant != LOADER:
            return None
        return METHOD if method_of(hf_quant_cfg) == METHOD else LOADER

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "ExtAscendConfig":
        return cls(layout_of(config))

    def maybe_update_config(
        self, model_name: str, hf_config: Any = None, revision: str | None = None
    ) -> None:
        headers = read_headers(model_name, revision) if self.layout else {}
        self.inventory = Inventory(self.layout, headers)
        asked = settings.of(hf_config, model_name, revision) if hf_config else settings.Settings()
        self.options = replace(
            self.options,
            int8_weights=bool(asked.weights or not self.layout),
            int4_experts=asked.weights == "int4",
            int8_activations=bool(asked.activations),
        )
        if hf_config is not None:
            # vLLM's compile cache hashes hf_config, but neither the layout nor this plugin.
            layout = repr((_source(), self.options, sorted(self.inventory.modules.items())))
            hf_config.ext_ascend_layout = hashlib.sha256(layout.encode()).hexdigest()

    def apply_vllm_mapper(self, hf_to_vllm_mapper: Any) -> None:
        self.inventory.rename(hf_to_vllm_mapper)

    def get_quant_method(
        self, layer: torch.nn.Module, prefix: str, **ascend_options: Any
    ) -> QuantizeMethodBase | None:
        from vllm_ext_ascend.layers.methods import method_for

        return method_for(self, layer, prefix, ascend_options)


@register_quantization_config(METHOD)
class Fp8Int4Config(ExtAscendConfig):
    """The published upload has no `quantization_config`."""

    def __init__(self, layout: Layout | None = None) -> None:
        super().__init__(layout or layout_of({"quant_method": METHOD}))
        self.options = replace(self.options, fp8_int4=requested_int8(self.options.on_ascend))

    def get_name(self) -> str:
        return METHOD

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> ExtAscendConfig:
        return cls(layout_of({**config, "quant_method": METHOD}))


def this_chip() -> str:
    """By the vendor's build, since asking an NPU would start its driver in the front end."""
    if current_platform.device_name != "npu":
        return "cuda" if current_platform.is_cuda_alike() else current_platform.device_name
    from vllm_ascend.device.device_config import get_ascend_device_type

    build = get_ascend_device_type().name
    return next((name for name, chip in ASCEND.items() if chip.build == build), "npu")


def _source() -> list[bytes]:
    """Any change to the package may change a compiled graph's operands or operators."""
    return [path.read_bytes() for path in sorted(Path(settings.__file__).parent.rglob("*.py"))]


def read_headers(model: str, revision: str | None) -> dict[str, Header]:
    from vllm.transformers_utils.config import get_safetensors_params_metadata

    from vllm_ext_ascend.files import model_scope, shards

    if Path(model).is_dir():
        return Checkpoint(model, bare=True).headers()
    if model_scope.chosen():  # vLLM's reader below asks Hugging Face even then.
        return shards.model_headers(model, revision)
    # Headers alone: where the weights are downloaded to is vLLM's business.
    remote = get_safetensors_params_metadata(model, revision=revision)
    if not remote:
        raise InputError(f"cannot read the tensor headers of {model}; serve it from a folder")
    return {name: Header(info["dtype"], tuple(info["shape"])) for name, info in remote.items()}
