"""LongCat-Flash's MTP drafter."""

import copy
from typing import Any

import torch
from torch import nn
from vllm.config import VllmConfig
from vllm.model_executor.layers.linear import ColumnParallelLinear
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.model_executor.models import deepseek_v2
from vllm.model_executor.models import longcat_flash_mtp as upstream
from vllm.model_executor.models.utils import AutoWeightsLoader, WeightsMapper
from vllm.sequence import IntermediateTensors

from vllm_ext_ascend.files.loading import Weights
from vllm_ext_ascend.layers.config import ExtAscendConfig
from vllm_ext_ascend.logs import logger
from vllm_ext_ascend.models.drafter import Drafter, Placeholder
from vllm_ext_ascend.models.longcat.model import PACKED_MODULES, fusions, scale_latent_norms
from vllm_ext_ascend.patching import overriding, rebound

_STORED = "model.mtp.layers.0"


class LongCatMultiTokenPredictorLayer(upstream.LongCatMultiTokenPredictorLayer):
    """Linears take the checkpoint's prefixes, which quantization configs name.

    The attention keeps `prefix`, whose index follows the target's and so gives it its own cache.
    """

    def __init__(self, config: Any, prefix: str, **kwargs: Any) -> None:
        attention = deepseek_v2.MultiHeadLatentAttentionWrapper
        mlp = f"{_STORED}.transformer_layer.mlp"
        with (
            rebound(
                deepseek_v2,
                MultiHeadLatentAttentionWrapper=overriding(attention, prefix=f"{prefix}.self_attn"),
                DeepseekV2MLP=overriding(deepseek_v2.DeepseekV2MLP, prefix=mlp),
            ),
            rebound(
                upstream,
                ReplicatedLinear=overriding(
                    ColumnParallelLinear, gather_output=True, prefix=f"{_STORED}.eh_proj"
                ),
            ),
        ):
            super().__init__(config, _STORED, **kwargs)
        # vllm-ascend's proposer puts the target's head here, and fails if there is no such place.
        self.shared_head = nn.ModuleDict({"head": Placeholder()})


class LongCatFlashMTP(Drafter, upstream.LongCatFlashMTP):
    packed_modules_mapping = PACKED_MODULES

    def __new__(cls, *, vllm_config: VllmConfig, prefix: str = "") -> Any:
        # LongCat-Flash-Lite's drafter goes by the same name, and stays upstream's.
        if vllm_config.model_config.architecture == "LongcatFlashNgramForCausalLM":
            return upstream.LongCatFlashMTP(vllm_config=vllm_config, prefix=prefix)
        return super().__new__(cls)

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        # The target's tables are shared, so none is allocated.
        with rebound(
            upstream,
            LongCatMultiTokenPredictorLayer=LongCatMultiTokenPredictorLayer,
            VocabParallelEmbedding=Placeholder,
            ParallelLMHead=Placeholder,
        ):
            super().__init__(vllm_config=_private_copy(vllm_config), prefix=prefix)
        self.set_up(vllm_config)
        # Apart from `model.embed_tokens`, which proposers overwrite with the target's.
        self.own_embedding: Any = VocabParallelEmbedding(
            self.config.vocab_size, self.config.hidden_size, prefix="model.mtp.embed_tokens"
        )

    def output_layer(self) -> Any:
        """vllm-ascend's proposer shares only the layer's head, and vLLM's share both."""
        (layer,) = self.model.layers.values()
        return layer.shared_head.head if isinstance(self.lm_head, Placeholder) else self.lm_head

    def embed_input_ids(self, input_ids: torch.Tensor) -> torch.Tensor:
        return (self.own_embedding or self.model.embed_tokens)(input_ids)

    def forward(
        self,
        input_ids: torch.Tensor,
        positions: torch.Tensor,
        hidden_states: torch.Tensor,
        intermediate_tensors: IntermediateTensors | None = None,
        inputs_embeds: torch.Tensor | None = None,
        spec_step_idx: int = 0,
    ) -> torch.Tensor:
        if inputs_embeds is None:
            inputs_embeds = self.embed_input_ids(input_ids)
        return self.model(input_ids, positions, hidden_states, inputs_embeds, spec_step_idx)

    def load_mtp_tensors(self, weights: Weights) -> set[str]:
        layer = f"model.layers.{self.model.mtp_start_layer_idx}"
        renames = {
            "model.mtp.embed_tokens.": "own_embedding." if self.own_embedding else None,
            "model.mtp.norm.": f"{layer}.final_layernorm.",
            f"{_STORED}.eh_proj.": f"{layer}.eh_proj.",
            f"{_STORED}.enorm.m.": f"{layer}.enorm.",
            f"{_STORED}.hnorm.m.": f"{layer}.hnorm.",
            f"{_STORED}.transformer_layer.": f"{layer}.mtp_block.",
            f"{_STORED}.": f"{layer}.mtp_block.",
        }
        mapper = fusions("mlp") | WeightsMapper(orig_to_new_prefix=renames)
        weights = scale_latent_norms(weights, self.config)
        return AutoWeightsLoader(self).load_weights(weights, mapper=mapper)

    def process_weights_after_loading(self) -> None:
        super().process_weights_after_loading()
        if self.own_embedding is None:
            return
        own, theirs = self.own_embedding.weight, getattr(self.model.embed_tokens, "weight", None)
        if theirs is not None and own.dtype == theirs.dtype and torch.equal(own, theirs):
            self.own_embedding = None
        logger.info(
            "The drafter uses %s embedding", "its own" if self.own_embedding else "the target's"
        )


def _private_copy(vllm_config: VllmConfig) -> VllmConfig:
    """Upstream's constructors edit the config that they are given, which is the target's."""
    config = copy.copy(vllm_config)
    config.model_config = copy.copy(config.model_config)
    hf_config = config.model_config.hf_config = copy.deepcopy(config.model_config.hf_config)
    hf_config.routed_scaling_factor = 1.0  # In float16, DeepSeek's block would divide by it.
    ours = isinstance(config.quant_config, ExtAscendConfig)  # It sees what is dense by itself.
    if "mtp" in getattr(hf_config, "disable_quant_module", ()) and not ours:
        config.quant_config = None
    return config
