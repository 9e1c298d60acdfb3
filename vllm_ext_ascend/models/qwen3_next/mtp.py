"""Qwen3-Next's MTP drafter."""

import torch
from vllm.config import VllmConfig
from vllm.model_executor.models import qwen3_next_mtp as upstream
from vllm.sequence import IntermediateTensors

from vllm_ext_ascend.files.loading import Weights
from vllm_ext_ascend.models import norms
from vllm_ext_ascend.models.drafter import Drafter


class Qwen3NextMTP(Drafter, upstream.Qwen3NextMTP):
    """Upstream's `fc` is already column-parallel and gathered, under the checkpoint's prefix."""

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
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
        norms.fold(self)
        return loaded

    def process_weights_after_loading(self) -> None:
        norms.fold(self)
        super().process_weights_after_loading()
