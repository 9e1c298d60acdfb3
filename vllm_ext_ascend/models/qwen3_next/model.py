"""Qwen3-Next, with its norms folded on an NPU. On CUDA and CPU it is upstream's model."""

from vllm.model_executor.models import qwen3_next as upstream

from vllm_ext_ascend.files.loading import Weights
from vllm_ext_ascend.models import norms


class Qwen3NextForCausalLM(upstream.Qwen3NextForCausalLM):
    def load_weights(self, weights: Weights) -> set[str]:
        loaded = super().load_weights(weights)
        norms.fold(self)
        return loaded

    def process_weights_after_loading(self) -> None:
        norms.fold(self)  # A saved state does not pass through `load_weights`.
