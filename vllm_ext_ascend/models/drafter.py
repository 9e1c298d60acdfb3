"""What the MTP drafters share: checked loading, and the target's tables."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from vllm.config import VllmConfig

from vllm_ext_ascend.errors import InputError
from vllm_ext_ascend.files.values import check_values
from vllm_ext_ascend.layers.loading import Weights
from vllm_ext_ascend.models.mtp_tensors import RESTORE, inventory
from vllm_ext_ascend.models.targets import target_of


class Borrowed(nn.Module):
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

    def load_mtp_tensors(self, weights: Weights) -> set[str]:
        """Load tensors that have passed the checks, and return the parameters that they filled."""
        raise NotImplementedError

    def load_weights(self, weights: Weights) -> set[str]:
        config = self._engine_config
        tensors = inventory(config.model_config.hf_config, config.quant_config is not None)
        current = None

        def checked() -> Iterator[tuple[str, torch.Tensor]]:
            nonlocal current
            for name, tensor in weights:
                if name.startswith(tensors.prefix):
                    tensors.add(name, tensor.shape, tensor.is_floating_point())
                    check_values(name, tensor)
                    current = f"{name} {tuple(tensor.shape)}"
                    yield name, tensor
                    current = None

        try:
            loaded = self.load_mtp_tensors(checked())
        except (AssertionError, AttributeError, KeyError, TypeError, ValueError) as error:
            if current is None:
                raise
            raise InputError(
                f"{current} does not fit the layer that quantization_config describes; {RESTORE}"
            ) from error
        if not self._loaded_once:  # Later loads are updates, which may be partial.
            self._loaded_once = True
            tensors.check_complete(experts=not config.parallel_config.enable_ep_weight_filter)
            self._check_filled(loaded)
        return loaded

    def _check_filled(self, loaded: set[str]) -> None:
        for name, _ in self.named_parameters():
            if name.endswith("weight_scale_inv") and name not in loaded:
                raise InputError(
                    f"the checkpoint has no scales for the drafter's {name}; restore them, or "
                    "list the layer among the ignored ones of quantization_config"
                )

    def process_weights_after_loading(self) -> None:
        """Borrow only now, so that vLLM does not load and repack the target's tables again."""
        target: Any = target_of(self._engine_config)
        self.lm_head = target.lm_head
        self.model.embed_tokens = target.model.embed_tokens

    def compute_logits(
        self, hidden_states: torch.Tensor, spec_step_idx: int = 0
    ) -> torch.Tensor | None:
        return self.logits_processor(self.lm_head, hidden_states)

    def get_top_tokens(self, hidden_states: torch.Tensor) -> torch.Tensor:
        return self.logits_processor.get_top_tokens(self.lm_head, hidden_states)
