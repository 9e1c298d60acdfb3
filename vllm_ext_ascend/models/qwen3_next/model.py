"""Qwen3-Next, with the NPU's fused norms. On CUDA and CPU it is upstream's model."""

from typing import Any

from vllm.config import VllmConfig
from vllm.model_executor.models import qwen3_next as upstream

from vllm_ext_ascend.compat import rebound
from vllm_ext_ascend.models.norms import use_npu_norms


class Qwen3NextDecoderLayer(upstream.Qwen3NextDecoderLayer):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # Not q_norm and k_norm: vllm-ascend's attention reads their weights as they are stored.
        use_npu_norms(self, "input_layernorm", "post_attention_layernorm")


class Qwen3NextForCausalLM(upstream.Qwen3NextForCausalLM):
    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        with rebound(upstream, Qwen3NextDecoderLayer=Qwen3NextDecoderLayer):
            super().__init__(vllm_config=vllm_config, prefix=prefix)
        use_npu_norms(self.model, "norm")
