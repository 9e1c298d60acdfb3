"""Qwen3-Next and LongCat-Flash at their real widths, with made-up weights and no checkpoint."""

from pathlib import Path
from typing import Any

import torch
import transformers
from vllm.config import ModelConfig
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader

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
    """Fills every weight with one stretch of noise, which is much quicker than drawing it all."""

    @torch.no_grad()
    def load_weights(self, model: Any, model_config: ModelConfig) -> None:
        noise = torch.randn(1_000_003, generator=torch.Generator().manual_seed(0))
        for name, parameter in model.named_parameters():
            if "scale" in name:
                parameter.fill_(1e-3)
            elif "norm" not in name:
                values = noise * (0.02 if parameter.is_floating_point() else 20)
                for part in parameter.view(-1).split(len(noise)):
                    part.copy_(values[: len(part)])
