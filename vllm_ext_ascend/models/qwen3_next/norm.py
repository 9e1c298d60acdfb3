"""Qwen3-Next's RMSNorm on an NPU."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from vllm.model_executor.layers.layernorm import GemmaRMSNorm

from vllm_ext_ascend.kernels.ascend import norm as operators
from vllm_ext_ascend.kernels.ascend.chips import chip
from vllm_ext_ascend.plugin import versions


class NPURMSNorm(GemmaRMSNorm):
    """Scales by `1 + weight`, which it computes at load and not in every call.

    The parameter keeps the stored value, so saved states and reloads are as without the plugin.
    """

    def __init__(self, hidden_size: int, eps: float) -> None:
        super().__init__(hidden_size, eps)
        self.folded_weight = torch.ones_like(self.weight)  # A reload would drop a buffer.
        self._add_and_norm = _operator_for_residuals()

    @classmethod
    def replacing(cls, norm: GemmaRMSNorm) -> "NPURMSNorm":
        """The result also extends vllm-ascend's class for this chip, which its fusions ask for."""
        vendors: Any = type(norm)
        return _extending(vendors)(len(norm.weight), norm.variance_epsilon)

    def fold(self) -> None:
        """It writes in place, since graphs hold the address."""
        if not self.weight.is_meta:  # As it is during a reload, until its tensor comes.
            self.folded_weight.copy_(1.0 + self.weight.detach())

    def forward_oot(self, x: torch.Tensor, residual: torch.Tensor | None = None) -> Any:
        if residual is None:
            return super().forward_oot(x)  # vllm-ascend's kernel for this takes the stored weight.
        return self._add_and_norm(x, residual, self.folded_weight, self.variance_epsilon)


@functools.cache
def _extending(vendors: type) -> type:
    return type(NPURMSNorm.__name__, (NPURMSNorm, vendors), {"__module__": __name__})


def _operator_for_residuals() -> Callable[..., tuple[torch.Tensor, torch.Tensor]]:
    if chip() == "310P":
        return operators.add_then_rms_norm
    return operators.custom_add_rms_norm if versions.has_custom_norm() else operators.add_rms_norm


def fold_norms(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, NPURMSNorm):
            module.fold()


def fold_after_reload(worker: Any) -> None:
    fold_norms(worker.model_runner.get_model())
