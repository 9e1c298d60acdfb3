"""Kernels on Ascend's own operators. No other package imports `torch_npu`.

No call waits for the device, copies from the host or leaves the AI cores, so ACL graphs work.
"""

import torch

from vllm_ext_ascend.kernels.ascend.chips import chip
from vllm_ext_ascend.kernels.ascend.expanded import Expanded
from vllm_ext_ascend.kernels.ascend.grouped import Grouped
from vllm_ext_ascend.kernels.ascend.paired import Paired
from vllm_ext_ascend.kernels.ascend.quant import GroupedQuant, Quant
from vllm_ext_ascend.kernels.ascend.weight_quant import PerChannel, PerGroup
from vllm_ext_ascend.kernels.base import Kernel


def kernels(device: torch.device) -> list[type[Kernel]]:
    if chip() == "310P":
        return [PerChannel, Expanded]
    return [Quant, PerChannel, PerGroup, GroupedQuant, Grouped, Paired, Expanded]
