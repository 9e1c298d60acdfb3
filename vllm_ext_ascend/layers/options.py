"""What the user asks of quantized layers, beyond what the checkpoint says."""

import os
from dataclasses import dataclass

import torch

from vllm_ext_ascend.errors import InputError
from vllm_ext_ascend.kernels import Activations
from vllm_ext_ascend.kernels.ascend.chips import chip
from vllm_ext_ascend.kernels.base import HALVES
from vllm_ext_ascend.weights.fp8_int4 import INT4
from vllm_ext_ascend.weights.layout import StoredModule
from vllm_ext_ascend.weights.scheme import FP8, Scheme

VARIABLE = "EXT_ASCEND_INT8"
_CHOICES = {"": (), "none": (), "fp8": (FP8,), "all": (FP8, INT4)}


@dataclass(frozen=True)
class Options:
    """Read once in the front end, so that all workers agree."""

    on_ascend: bool
    int8_weights: str = ""  # The value of EXT_ASCEND_INT8.
    int8_activations: bool = False

    def activations(self, module: StoredModule) -> Activations:
        if module.int8_inputs:
            return Activations.INT8
        return Activations.INT8_IF_FASTER if self.int8_activations else Activations.FLOAT

    def as_int8(self, scheme: Scheme, dtype: torch.dtype) -> bool:
        """Whether a weight of `fp8_int4` is rounded again as it loads, to int8 per channel."""
        if not self.int8_weights:  # A2 and A3 have no FP8, and would expand it for every call.
            return self.on_ascend and scheme == FP8 and dtype in HALVES and chip() in ("A2", "A3")
        if _CHOICES[self.int8_weights] and (dtype not in HALVES or chip() == "310P"):
            raise InputError(
                f"{VARIABLE} needs an Ascend A2, A3 or 950 and a 16-bit --dtype; unset it"
            )
        return scheme in _CHOICES[self.int8_weights]


def requested_int8(on_ascend: bool) -> str:
    value = os.environ.get(VARIABLE, "")
    if value not in _CHOICES:
        raise InputError(f"{VARIABLE} is {value!r}; set it to none, fp8 or all, or unset it")
    if _CHOICES[value] and not on_ascend:
        raise InputError(f"{VARIABLE} is for Ascend NPUs only; unset it")
    return value
