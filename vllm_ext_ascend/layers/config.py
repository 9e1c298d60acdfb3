"""Give each vLLM layer the method that the checkpoint's tensor headers call for.

vLLM imports this in the middle of its own layers, so those are imported only when needed.
"""

import hashlib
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
from vllm_ext_ascend.files.shards import model_headers
from vllm_ext_ascend.layers.device import this_device
from vllm_ext_ascend.layers.inventory import Inventory
from vllm_ext_ascend.planning import roles
from vllm_ext_ascend.planning.options import options_for
from vllm_ext_ascend.weights.layout import Layout
from vllm_ext_ascend.weights.layouts import layout_of, method_of


@register_quantization_config(LOADER)
class ExtAscendConfig(QuantizationConfig):
    # vllm-ascend's Mooncake connector reads these from any quantization config.
    enable_fa_quant = False
    enable_c8_quant = False
    inventory: Inventory
    load_format = "auto"
    drafts_blocks = False

    def __init__(self, layout: Layout | None = None) -> None:
        super().__init__()
        self.layout = layout  # None for a dense checkpoint.
        chip = this_device(current_platform.device_name).chip
        self.options = options_for(chip, layout, settings.Settings())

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
        self.load_format = settings.kept(hf_config, "load_format") or "auto"
        headers = model_headers(model_name, revision, self.load_format) if self.layout else {}
        self.inventory = Inventory(self.layout, headers)
        asked = settings.of(hf_config, model_name, revision) if hf_config else settings.Settings()
        self.options = options_for(self.options.chip, self.layout, asked)
        if hf_config is not None:
            self.drafts_blocks = roles.drafts_blocks(hf_config.architectures)
            text = hf_config.get_text_config()
            self.inventory.renumber_drafter(getattr(text, "num_hidden_layers", None) or 0)
            if self.inventory.fp8_tables:  # vLLM would otherwise go by the class of this config.
                text.ple_embedding_dtype = "float8_e4m3fn"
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

    def get_name(self) -> str:
        return METHOD

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> ExtAscendConfig:
        return cls(layout_of({**config, "quant_method": METHOD}))


def _source() -> list[bytes]:
    """Any change to the package may change a compiled graph's operands or operators."""
    return [path.read_bytes() for path in sorted(Path(settings.__file__).parent.rglob("*.py"))]
