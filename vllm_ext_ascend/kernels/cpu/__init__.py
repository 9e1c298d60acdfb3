"""The CPU's kernels: the C++ of `csrc`, compiled for this machine on first use."""

import torch

from vllm_ext_ascend.kernels.base import Kernel
from vllm_ext_ascend.kernels.cpu.kernel import CpuKernel, CpuRowsKernel
from vllm_ext_ascend.kernels.cpu.library import load

__all__ = ["kernels"]


def kernels(device: torch.device) -> list[type[Kernel]]:
    load()
    return [CpuKernel, CpuRowsKernel]
