"""`fp8_int4` in Transformers' registry of quantizers. Importing this module adds it there."""

from typing import Any

from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from vllm_ext_ascend.constants import METHOD
from vllm_ext_ascend.errors import InputError


@register_quantization_config(METHOD)
class Fp8Int4Config(QuantizationConfigMixin):
    def __init__(self, **stored: Any) -> None:
        self.__dict__.update(stored, quant_method=METHOD)


@register_quantizer(METHOD)
class Fp8Int4Quantizer(HfQuantizer):
    is_trainable = False

    def is_serializable(self, **_: Any) -> bool:
        return True

    def validate_environment(self, *_: Any, **__: Any) -> None:
        if not self.pre_quantized:
            raise InputError(f"Transformers only loads {METHOD}; run `vllm-ext-ascend quantize`")

    def update_tp_plan(self, config: Any) -> Any:
        """This is the one step that sees the config before its weights are looked for."""
        # It names a file that does not exist, to stop a Transformers that lacks this quantizer.
        if "vllm_ext_ascend" in (getattr(config, "transformers_weights", None) or ""):
            del config.transformers_weights
        return config

    update_attn_implementation = update_tp_plan  # That step in later releases.

    def _process_model_before_weight_loading(
        self, model: Any, checkpoint_files: list[str] | None = None, **_: Any
    ) -> None:
        from vllm_ext_ascend.transformers.loading import Loading

        if not checkpoint_files:
            raise InputError(f"{METHOD} loads from safetensors files; give the model's folder")
        self._loading = Loading(model, checkpoint_files, self.quantization_config.to_dict())

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> Any:
        self._loading.finish()
        del self._loading
        return model
