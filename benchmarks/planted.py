"""Qwen3-Next and LongCat-Flash at their real widths, with made-up weights and no checkpoint."""

from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn
from vllm.config import ModelConfig
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader

DRAFT_ROWS = 32768
# Transformers' defaults are the published shapes. A step still reads 10 of Qwen3-Next's experts,
# and LongCat's drafter has none.
CONFIGS = {
    "qwen3-next": transformers.Qwen3NextConfig(
        architectures=["Qwen3NextForCausalLM"], num_hidden_layers=4, num_experts=32
    ),
    "longcat": transformers.LongcatFlashConfig(
        architectures=["LongcatFlashForCausalLM"],
        num_layers=1,
        n_routed_experts=2,
        zero_expert_num=2,
        moe_topk=2,
        max_position_embeddings=4096,
    ),
}


def save_config(name: str, folder: Path) -> None:
    CONFIGS[name].save_pretrained(folder)


@register_model_loader("planted")
class PlantedLoader(DummyModelLoader):
    """Blocks add next to nothing, so both models answer token i with i + 1, below DRAFT_ROWS."""

    @torch.no_grad()
    def load_weights(self, model: Any, model_config: ModelConfig) -> None:
        seeded = torch.Generator().manual_seed(0)
        noise = 1e-3 * torch.randn(1_000_003, generator=seeded)
        shape = model_config.get_vocab_size(), model_config.get_hidden_size()
        table = torch.randn(DRAFT_ROWS, shape[1], generator=seeded, dtype=torch.bfloat16)

        def tiled(weight: torch.Tensor) -> torch.Tensor:
            for part in weight.view(-1).split(len(noise)):
                part.copy_(noise[: len(part)])
            return weight

        def head(weight: torch.Tensor) -> torch.Tensor:
            tiled(weight)[:DRAFT_ROWS] = table.roll(1, 0) / shape[1]
            return weight

        parameter: nn.Parameter
        for name, parameter in model.named_parameters():
            if name == "lm_head.weight":
                head(parameter)
            elif name.endswith(("embed_tokens.weight", "own_embedding.weight")):
                tiled(parameter)[:DRAFT_ROWS] = table
            elif name.endswith(("fc.weight", "eh_proj.weight")):
                parameter.copy_(torch.eye(*parameter.shape))
            elif "norm" not in name:
                tiled(parameter)
