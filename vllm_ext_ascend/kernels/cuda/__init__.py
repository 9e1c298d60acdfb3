"""Kernels for NVIDIA GPUs: vLLM's own and Humming's wherever they take a weight, else Triton."""

import torch

from vllm_ext_ascend.kernels.base import Kernel
from vllm_ext_ascend.kernels.cuda.humming import Humming
from vllm_ext_ascend.kernels.cuda.vllm_kernel import HummingCutlass, Vllm


def kernels(device: torch.device) -> list[type[Kernel]]:
    if torch.cuda.get_device_capability(device) < (8, 0):
        return [Vllm]
    from vllm_ext_ascend.kernels.cuda.triton_kernel import Triton

    return [HummingCutlass, Humming, Vllm, Triton]
