"""LongCat-Flash as published: with MTP tensors, and with identity experts on every device."""

import functools
import re
import sys
from collections.abc import Iterator
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.model_executor.models import longcat_flash as upstream
from vllm.model_executor.models.utils import AutoWeightsLoader, WeightsMapper, extract_layer_index
from vllm.platforms import current_platform

from vllm_ext_ascend.files.loading import Weights
from vllm_ext_ascend.models.longcat.moe import LongcatMoe
from vllm_ext_ascend.patching import rebound
from vllm_ext_ascend.plugin.versions import scales_latent_norms

PACKED_MODULES = {
    "fused_qkv_a_proj": ["q_a_proj", "kv_a_proj_with_mqa"],
    "gate_up_proj": ["gate_proj", "up_proj"],
}


def fusions(*mlps: str) -> WeightsMapper:
    """Map projections to the layers that fuse them. Routed experts have their own loader."""
    parents = {"fused_qkv_a_proj": [""], "gate_up_proj": mlps}
    return WeightsMapper(
        orig_to_new_stacked={
            f"{parent}.{part}.": (f"{parent}.{fused}.", index)
            for fused, parts in PACKED_MODULES.items()
            for index, part in enumerate(parts)
            for parent in parents[fused]
        }
    )


def scale_latent_norms(weights: Weights, config: Any) -> Iterator[tuple[str, torch.Tensor]]:
    """Scale each tensor on its way in: once, in any order of shards and on every reload."""
    if scales_latent_norms():
        yield from weights
        return
    scaled = {
        "q_a_layernorm.weight": config.mla_scale_q_lora,
        "kv_a_layernorm.weight": config.mla_scale_kv_lora,
    }
    for name, tensor in weights:
        if scaled.get(".".join(name.split(".")[-2:])):
            tensor = tensor.float() * (config.hidden_size / len(tensor)) ** 0.5
        yield name, tensor


class FlashDecoderLayer(upstream.FlashDecoderLayer):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        moe = upstream.LongcatMoe if current_platform.is_cuda_alike() else LongcatMoe
        # vllm-ascend's constructor for MLA expects one number in a name, and these have two.
        attention = sys.modules[upstream.DeepseekV2MLAAttention.__init__.__module__]
        index = functools.partial(extract_layer_index, num_attn_module=2)
        with rebound(upstream, LongcatMoe=moe), rebound(attention, extract_layer_index=index):
            super().__init__(*args, **kwargs)


class FlashModel(upstream.FlashModel):
    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        with rebound(upstream, FlashDecoderLayer=FlashDecoderLayer):
            super().__init__(vllm_config=vllm_config, prefix=prefix)

    def load_weights(self, weights: Weights) -> set[str]:
        own = ((name, tensor) for name, tensor in weights if not self._is_unused(name))
        loader = AutoWeightsLoader(self)
        return loader.load_weights(
            scale_latent_norms(own, self.config), mapper=fusions("mlps.0", "mlps.1")
        )

    def _is_unused(self, name: str) -> bool:
        """The drafter's tensors, an old cache scale, and Transformers' for identity experts."""
        expert = re.search(r"\.experts\.(\d+)\.", name)
        identity = bool(expert and int(expert[1]) >= self.config.n_routed_experts)
        return identity or name.startswith("mtp.") or name.endswith(".kv_scale")


class LongcatFlashForCausalLM(upstream.LongcatFlashForCausalLM):
    packed_modules_mapping = PACKED_MODULES

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        with rebound(upstream, FlashModel=FlashModel):
            super().__init__(vllm_config=vllm_config, prefix=prefix)
