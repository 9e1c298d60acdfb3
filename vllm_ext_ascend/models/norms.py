"""RMS norms on the NPU's fused kernels."""

import torch
from torch import nn
from vllm.model_executor.layers.layernorm import GemmaRMSNorm
from vllm.model_executor.model_loader.weight_utils import default_weight_loader
from vllm.platforms import current_platform

from vllm_ext_ascend.ops import npu


class NpuRMSNorm(nn.Module):
    """Holds `offset + weight`, added as the weight loads, so that a call is one kernel."""

    def __init__(self, width: int, eps: float, offset: float) -> None:
        super().__init__()
        self.variance_epsilon, self._offset = eps, offset
        self.weight = nn.Parameter(torch.ones(width), requires_grad=False)
        vars(self.weight)["weight_loader"] = self._load

    def _load(self, param: nn.Parameter, loaded_weight: torch.Tensor) -> None:
        default_weight_loader(param, loaded_weight.float() + self._offset)

    def forward(
        self, x: torch.Tensor, residual: torch.Tensor | None = None
    ) -> torch.Tensor | tuple[torch.Tensor, torch.Tensor]:
        if residual is None:
            return npu.rms_norm(x, self.weight, self.variance_epsilon)
        return npu.add_rms_norm(x, residual, self.weight, self.variance_epsilon)


def use_npu_norms(module: nn.Module, *names: str) -> None:
    """On an NPU, replace these norms of a new module. Elsewhere upstream's stay."""
    if current_platform.ray_device_key != "NPU":
        return
    for name in names:
        stock = getattr(module, name)
        if hasattr(stock, "weight"):  # Another pipeline stage may hold it.
            offset = 1.0 if isinstance(stock, GemmaRMSNorm) else 0.0
            setattr(module, name, NpuRMSNorm(len(stock.weight), stock.variance_epsilon, offset))
