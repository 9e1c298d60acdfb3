"""LongCat-Flash's identity experts, for devices that lack upstream's CUDA router.

vllm-ascend pads, splits and gathers tokens before its router sees them, and reduces at a point that
depends on the batch. So the experts are chosen before all that, and the identity term is added
after it, when every rank holds the whole result for its own tokens.
"""

from typing import Any

import torch
from vllm.config import get_current_vllm_config
from vllm.model_executor.models import longcat_flash as upstream

from vllm_ext_ascend.patching import rebound


class LongcatMoe(upstream.LongcatMoe):
    def __init__(self, config: Any, num_experts: int, top_k: int, **kwargs: Any) -> None:
        stock_factory = upstream.FusedMoEFactory  # vllm-ascend puts its own here.
        spread = get_current_vllm_config().parallel_config.enable_expert_parallel

        def real_experts(**arguments: Any) -> Any:
            """Kernels must get no identity expert."""
            arguments.update(
                zero_expert_type=None,
                e_score_correction_bias=None,
                routed_scaling_factor=1.0,
                top_k=min(top_k, num_experts),
                custom_routing_function=_distinct_experts if spread else _fewest_experts,
            )
            return stock_factory(**arguments)

        with rebound(upstream, FusedMoEFactory=real_experts):
            super().__init__(config, num_experts, top_k, **kwargs)
        self.real_experts, self.top_k = num_experts, top_k
        self.routed_scaling_factor = config.routed_scaling_factor

    def forward(self, hidden_states: torch.Tensor) -> torch.Tensor:
        """Fixed shapes and no state, so that it can be compiled and captured."""
        scores = self.router(hidden_states.to(self.router_params_dtype)).float().softmax(-1)
        picks = (scores + self.router.e_score_correction_bias).topk(self.top_k).indices
        weights = scores.gather(-1, picks) * self.routed_scaling_factor
        identity = (weights * (picks >= self.real_experts)).sum(-1, keepdim=True)
        # Before the experts run, because their kernels may write over their input.
        identity_term = (identity * hidden_states).to(hidden_states.dtype)
        # A picked expert's weight; for the others, a negative number that keeps their order.
        gates = (scores - 1).scatter(-1, picks, weights)[:, : self.real_experts].contiguous()
        return self.experts(hidden_states=hidden_states, router_logits=gates) + identity_term


def _distinct_experts(
    gating_output: torch.Tensor, topk: int, **_: Any
) -> tuple[torch.Tensor, torch.Tensor]:
    """Give each identity pick's slot to the next best real expert, at weight zero.

    No expert is named twice for a token, and no rank receives all the idle slots.
    """
    weights, ids = gating_output.topk(topk)
    return weights.clamp(min=0), ids.int()


def _fewest_experts(
    gating_output: torch.Tensor, topk: int, **_: Any
) -> tuple[torch.Tensor, torch.Tensor]:
    """Give those slots to the token's first expert instead, whose weights are read anyway."""
    weights, ids = _distinct_experts(gating_output, topk)
    return weights, torch.where(weights > 0, ids, ids[:, :1])
