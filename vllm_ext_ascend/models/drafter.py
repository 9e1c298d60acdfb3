"""What the MTP drafters share: checked loading, and the target's embedding and head."""

import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from vllm.config import VllmConfig

from vllm_ext_ascend.errors import InputError
from vllm_ext_ascend.files.loading import RESTORE, Weights, load_checked
from vllm_ext_ascend.models.mtp_tensors import inventory


class Placeholder(nn.Module):
    """Holds the place of an embedding or head until the target's takes it."""

    def __init__(self, *_: Any, **__: Any) -> None:
        super().__init__()


class Drafter:
    """Comes first among the bases of a subclass of an upstream drafter."""

    model: Any
    lm_head: Any
    logits_processor: Any
    named_parameters: Any
    has_own_lm_head = False

    def set_up(self, config: VllmConfig) -> None:
        self._engine_config = config
        self._loaded_once = False
        self._target: weakref.ref[Any] | None = None

    def share_tables_with(self, target: nn.Module | None) -> None:
        """Load no embedding or head. Without this call, the drafter has those of upstream's."""
        if target is not None:
            self._target = weakref.ref(target)
            self.lm_head, self.model.embed_tokens = Placeholder(), Placeholder()

    def load_mtp_tensors(self, weights: Weights) -> set[str]:
        """Load tensors that have passed the checks, and return the parameters that they filled."""
        raise NotImplementedError

    def load_weights(self, weights: Weights) -> set[str]:
        config = self._engine_config
        tensors = inventory(config.model_config.hf_config)
        own_tables = self._target is None and not isinstance(self.lm_head, Placeholder)
        # Now, because a method that quantizes as it loads adds scales that no checkpoint has.
        scales = [name for name, _ in self.named_parameters() if name.endswith("weight_scale_inv")]

        def own() -> Iterator[tuple[str, torch.Tensor]]:
            for name, tensor in weights:
                if name.startswith(tensors.prefix):
                    tensors.add(name, tensor.shape, tensor.is_floating_point())
                    self._check_bias(name, tensor)
                    yield name, tensor
                elif own_tables and ("embed_tokens" in name or "lm_head" in name):
                    yield name, tensor

        loaded = load_checked(self.load_mtp_tensors, own())
        if not self._loaded_once:  # Later loads are updates, which may be partial.
            self._loaded_once = True
            tensors.check_complete(experts=not config.parallel_config.enable_ep_weight_filter)
            if getattr(config.model_config.hf_config, "quantization_config", None):
                _check_scales(scales, loaded)
        return loaded

    def _check_bias(self, name: str, tensor: torch.Tensor) -> None:
        """vLLM drops a bias that a layer lacks, which is right only if it is zero."""
        config = self._engine_config
        expected = config.quant_config or getattr(config.model_config.hf_config, "qkv_bias", False)
        if name.endswith(".bias") and not expected and tensor.any():
            raise InputError(f"{name} is surplus: the drafter has no such tensor; {RESTORE}")

    def process_weights_after_loading(self) -> None:
        """Share only now, so that vLLM does not load and repack the target's tables again."""
        if self._target and (target := self._target()):
            self.lm_head, self.model.embed_tokens = target.lm_head, target.model.embed_tokens

    def output_layer(self) -> Any:
        return self.lm_head

    def compute_logits(
        self, hidden_states: torch.Tensor, spec_step_idx: int = 0
    ) -> torch.Tensor | None:
        return self.logits_processor(self.output_layer(), hidden_states)

    def get_top_tokens(self, hidden_states: torch.Tensor) -> torch.Tensor:
        return self.logits_processor.get_top_tokens(self.output_layer(), hidden_states)


def _check_scales(scales: list[str], loaded: set[str]) -> None:
    """A block-FP8 layer would take a BF16 weight without a word, and draft nonsense."""
    for name in scales:
        # vLLM 0.30 reports the experts' parameters without the module that holds them.
        if not {name, name.replace(".routed_experts.", ".")} & loaded:
            raise InputError(
                f"the checkpoint has no scales for the drafter's {name}; restore them, or "
                "list the layer among the ignored ones of quantization_config"
            )
