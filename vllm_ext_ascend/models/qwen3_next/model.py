"""Qwen3-Next. An NPU gets the layers below, and CUDA and a CPU get upstream's own."""

from typing import Any

from vllm.config import VllmConfig
from vllm.distributed import get_pp_group
from vllm.model_executor.models import qwen3_next as upstream

from vllm_ext_ascend.files.loading import Weights
from vllm_ext_ascend.models.qwen3_next import NPU_LAYERS
from vllm_ext_ascend.models.qwen3_next.norm import NPURMSNorm, fold_norms
from vllm_ext_ascend.patching import rebound


class Qwen3NextDecoderLayer(upstream.Qwen3NextDecoderLayer):
    """input_layernorm → attention or gated delta net → post_attention_layernorm → experts."""

    input_layernorm: NPURMSNorm
    post_attention_layernorm: NPURMSNorm

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.input_layernorm = NPURMSNorm.replacing(self.input_layernorm)
        self.post_attention_layernorm = NPURMSNorm.replacing(self.post_attention_layernorm)


class Qwen3NextModel(upstream.Qwen3NextModel):
    norm: NPURMSNorm

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        with rebound(upstream, Qwen3NextDecoderLayer=Qwen3NextDecoderLayer):
            super().__init__(vllm_config=vllm_config, prefix=prefix)
        if get_pp_group().is_last_rank:
            self.norm = NPURMSNorm.replacing(self.norm)


class Qwen3NextForCausalLM(upstream.Qwen3NextForCausalLM):
    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        model = Qwen3NextModel if has_npu_layers(vllm_config) else upstream.Qwen3NextModel
        with rebound(upstream, Qwen3NextModel=model):
            super().__init__(vllm_config=vllm_config, prefix=prefix)

    def load_weights(self, weights: Weights) -> set[str]:
        loaded = super().load_weights(weights)
        fold_norms(self)
        return loaded

    def process_weights_after_loading(self) -> None:
        fold_norms(self)  # A saved state does not pass through `load_weights`.


def has_npu_layers(config: VllmConfig) -> bool:
    return getattr(config.model_config.hf_config, NPU_LAYERS, False)
