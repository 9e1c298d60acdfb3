"""On an NPU, compute the `1 + weight` of a Gemma-style norm once, and not on every call.

The norm stays vllm-ascend's, with its kernels, and its parameter keeps the stored value. So a saved
state, a fusion pass and the answers are the same as without the plugin.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from vllm.config import VllmConfig
from vllm.platforms import current_platform

from vllm_ext_ascend.models import loaders

# Kept in hf_config, which is part of the compile cache's key.
_ATTRIBUTE = "ext_ascend_folded_norms"


class _Sum:
    """Takes the place of the weight in `1.0 + weight`, and gives the result at no cost."""

    def __init__(self, value: torch.Tensor) -> None:
        self.value = value

    def __radd__(self, one: float) -> torch.Tensor:
        return self.value


class _FoldedForward:
    """The norm's own forward. Without a residual, its kernel reads the stored weight."""

    def __init__(self, norm: Any) -> None:
        self._norm, self._forward = norm, type(norm).forward_oot
        self.weight = _Sum(torch.empty_like(norm.weight))
        self.variance_epsilon = norm.variance_epsilon

    def __call__(self, x: torch.Tensor, residual: torch.Tensor | None = None) -> Any:
        return self._forward(self._norm if residual is None else self, x, residual)


def plan(config: VllmConfig) -> None:
    """Fold only where every write to a weight is followed by `fold`."""
    updated_in_place = config.model_config.enable_sleep_mode or config.weight_transfer_config
    if current_platform.ray_device_key != "NPU" or updated_in_place:
        return
    if all(map(loaders.builds_through_hook, (config.load_config, loaders.of_drafter(config)))):
        setattr(config.model_config.hf_config, _ATTRIBUTE, True)


def fold(model: nn.Module) -> None:
    """Take up the weights as they are now. Sums keep their addresses, which graphs hold."""
    if not getattr(getattr(model, "config", None), _ATTRIBUTE, False):
        return
    from vllm.model_executor.layers.layernorm import GemmaRMSNorm

    norm: Any
    for norm in model.modules():
        # During a reload, a weight that is yet to come is on the meta device.
        if not isinstance(norm, GemmaRMSNorm) or norm.weight.is_meta:
            continue
        if norm._forward_method == norm.forward_oot:
            norm._forward_method = _FoldedForward(norm)
        if isinstance(norm._forward_method, _FoldedForward):
            norm._forward_method.weight.value.copy_(1.0 + norm.weight.detach())


def fold_after_reload(
    original: Callable[..., None], worker: Any, *args: Any, **kwargs: Any
) -> None:
    original(worker, *args, **kwargs)
    fold(worker.model_runner.get_model())
