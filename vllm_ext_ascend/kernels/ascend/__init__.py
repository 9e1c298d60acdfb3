"""Kernels on Ascend's own operators. No other package imports `torch_npu`.

No call waits for the device, copies from the host or leaves the AI cores, so ACL graphs work.
"""

import torch

from vllm_ext_ascend.kernels.ascend.chips import chip
from vllm_ext_ascend.kernels.ascend.expanded import Expanded
from vllm_ext_ascend.kernels.ascend.grouped import Grouped, GroupedApart
from vllm_ext_ascend.kernels.ascend.paired import Paired
from vllm_ext_ascend.kernels.ascend.quant import (
    GroupedDequant,
    GroupedQuant,
    Quant,
    QuantIfFaster,
    RotateQuant,
)
from vllm_ext_ascend.kernels.ascend.w4a8 import RotateW4A8, W4A8Kernel
from vllm_ext_ascend.kernels.ascend.weight_quant import PerChannel, PerGroup
from vllm_ext_ascend.kernels.base import Kernel


def kernels(device: torch.device) -> list[type[Kernel]]:
    if chip() == "310P":
        return [PerChannel, PerGroup, GroupedDequant, Expanded]
    rounding: list[type[Kernel]] = [RotateQuant, Quant, GroupedQuant, RotateW4A8, W4A8Kernel]
    return [*rounding, QuantIfFaster, PerChannel, PerGroup, Grouped, GroupedApart, Paired, Expanded]
