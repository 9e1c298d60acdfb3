"""Qwen3-Next's MTP drafter. An NPU gets the predictor below, and CUDA and a CPU get upstream's."""

import torch
from vllm.config import VllmConfig
from vllm.model_executor.layers.linear import ColumnParallelLinear
from vllm.model_executor.models import qwen3_next_mtp as upstream
from vllm.sequence import IntermediateTensors

from vllm_ext_ascend.files.loading import Weights
from vllm_ext_ascend.models.drafter import Drafter
from vllm_ext_ascend.models.qwen3_next.model import Qwen3NextDecoderLayer, has_npu_layers
from vllm_ext_ascend.models.qwen3_next.norm import NPURMSNorm, fold_norms
from vllm_ext_ascend.patching import rebound


class Qwen3NextMultiTokenPredictor(upstream.Qwen3NextMultiTokenPredictor):
    """The next token's embedding and the model's hidden state, each normed → fc → layer → norm."""

    pre_fc_norm_embedding: NPURMSNorm
    pre_fc_norm_hidden: NPURMSNorm
    fc: ColumnParallelLinear  # Upstream's: each rank computes a share of it, and all gather them.
    norm: NPURMSNorm

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        with rebound(upstream, Qwen3NextDecoderLayer=Qwen3NextDecoderLayer):
            super().__init__(vllm_config=vllm_config, prefix=prefix)
        self.pre_fc_norm_embedding = NPURMSNorm.replacing(self.pre_fc_norm_embedding)
        self.pre_fc_norm_hidden = NPURMSNorm.replacing(self.pre_fc_norm_hidden)
        self.norm = NPURMSNorm.replacing(self.norm)


class Qwen3NextMTP(Drafter, upstream.Qwen3NextMTP):
    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        npu = has_npu_layers(vllm_config)
        predictor = Qwen3NextMultiTokenPredictor if npu else upstream.Qwen3NextMultiTokenPredictor
        with rebound(upstream, Qwen3NextMultiTokenPredictor=predictor):
            super().__init__(vllm_config=vllm_config, prefix=prefix)
        self.set_up(vllm_config)
        if self.model.num_mtp_layers > 1:
            # vLLM compiles without guards, which would fix the first step's layer for all steps.
            self.do_not_compile = self.model.do_not_compile = True

    def forward(
        self,
        input_ids: torch.Tensor | None,
        positions: torch.Tensor,
        hidden_states: torch.Tensor,
        intermediate_tensors: IntermediateTensors | None = None,
        inputs_embeds: torch.Tensor | None = None,
        spec_step_idx: int = 0,
        **_: object,
    ) -> torch.Tensor:
        return self.model(
            input_ids, positions, hidden_states, intermediate_tensors, inputs_embeds, spec_step_idx
        )

    def load_mtp_tensors(self, weights: Weights) -> set[str]:
        loaded = upstream.Qwen3NextMTP.load_weights(self, weights)
        fold_norms(self)
        return loaded

    def process_weights_after_loading(self) -> None:
        fold_norms(self)
        super().process_weights_after_loading()
