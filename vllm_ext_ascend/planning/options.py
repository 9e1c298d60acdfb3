"""The scheme in which a layer is held: the checkpoint's, or another by a setting or the chip."""

from __future__ import annotations

import os
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from vllm_ext_ascend.constants import METHOD
from vllm_ext_ascend.errors import InputError
from vllm_ext_ascend.planning.chips import ASCEND, FUSED_ROTATION
from vllm_ext_ascend.settings import Settings
from vllm_ext_ascend.weights.fp8_int4 import INT4
from vllm_ext_ascend.weights.layout import Layout
from vllm_ext_ascend.weights.scheme import (
    FP8,
    INT8,
    ROTATIONS,
    W4A8,
    W8A8,
    Inputs,
    Scheme,
    rotated,
    rotated_for_ascend,
)

if TYPE_CHECKING:
    import torch

VARIABLE = "EXT_ASCEND_INT8"
_CHOICES = {"": (), "none": (), "fp8": (FP8,), "all": (FP8, INT4)}
_INT4_ROTATION = 256


@dataclass(frozen=True)
class Options:
    """Read once in the front end, so that all workers agree.

    `chip` is a name in the table of chips, or torch's name for any other device.
    `fp8_int4` is the value of EXT_ASCEND_INT8 for such a checkpoint, and None for any other.
    `int8_on` are the chips on which the checkpoint itself asks for int8. A GPU's worker turns
    `rotates_experts` off for a layer that Humming cannot serve: vLLM's other kernels fuse an
    expert's two matmuls, so nothing could rotate the second's inputs.
    """

    chip: str
    int8_weights: bool = False
    int4_experts: bool = False
    int8_activations: bool = False
    fp8_int4: str | None = None
    int8_on: tuple[str, ...] = ()
    rotates_experts: bool = True

    @property
    def on_ascend(self) -> bool:
        return self.chip in (*ASCEND, "npu")

    @property
    def device(self) -> str:
        return "npu" if self.on_ascend else self.chip

    def linear(self, stored: Scheme | None, rows: int, columns: int, dtype: torch.dtype) -> Scheme:
        """`stored` is None for a dense layer. The sizes are those of one rank's share."""
        if stored and not self._converts(stored, dtype, experts=False):
            return self._as_stored(stored)
        if self.chip == "310P":
            return INT8
        if self.on_ascend:
            return rotated_for_ascend(W8A8, columns)
        # Massive inputs reach an MLP's second matrix, which needs the widest block. Its extra step
        # costs least there too, since the compiler can fuse it with the activation.
        second = self.device == "cuda" and columns > rows
        return rotated(W8A8, rows, columns, ROTATIONS[-1] if second else self._widest)

    def experts(
        self,
        stored: Scheme | None,
        rows: int,
        columns: int,
        dtype: torch.dtype,
        second: bool = False,
    ) -> Scheme:
        """`second` is the down projection."""
        if stored and not self._converts(stored, dtype, experts=True):
            return self._as_stored(stored)
        if not self.rotates_experts:
            return INT8
        if self.int4_experts and stored and stored.rotation and stored.unrotated == W4A8:
            return stored  # Rounding it again would lose as much again.
        if self.on_ascend:
            int4, int8 = (rotated_for_ascend(scheme, columns) for scheme in (W4A8, W8A8))
        else:
            int4 = rotated(W4A8, rows, columns, _INT4_ROTATION)
            int8 = rotated(W8A8, rows, columns, self._widest)
        # One scale a row is too coarse for int4 that is not rotated.
        if self.int4_experts and int4.rotation:
            return int4
        # vllm-ascend's fused operator rounds the second matmul's inputs as it makes them.
        return W8A8 if second and self.on_ascend and self.chip != "310P" else int8

    def table(self, stored: Scheme, dtype: torch.dtype) -> Scheme:
        """For an embedding that is the output layer too. A lookup needs it unrotated."""
        converts = self.on_ascend and self._converts(stored, dtype, experts=False)
        return self._as_stored(INT8 if converts else stored)

    def rounded_table(self, rows: int, columns: int, dtype: torch.dtype) -> Scheme:
        """For a dense embedding. Only a CPU's W8A8 kernel reads rows as they lie."""
        scheme = self.linear(None, rows, columns, dtype)
        if self.chip == "cpu" or not scheme.rotation:
            return scheme
        return replace(scheme, inputs=Inputs.INT8_IF_FASTER if self.on_ascend else Inputs.FLOAT)

    @property
    def _widest(self) -> int | None:
        """Humming rotates by butterflies, so there a narrow layer can afford a wide block."""
        return FUSED_ROTATION if self.device == "cuda" else None

    def _as_stored(self, stored: Scheme) -> Scheme:
        allowed = self.int8_activations and stored.inputs is Inputs.FLOAT
        return replace(stored, inputs=Inputs.INT8_IF_FASTER) if allowed else stored

    def _converts(self, stored: Scheme, dtype: torch.dtype, experts: bool) -> bool:
        if self.int8_weights:
            return True
        if self.fp8_int4:
            if _CHOICES[self.fp8_int4] and (dtype.itemsize != 2 or self.chip == "310P"):
                raise InputError(
                    f"{VARIABLE} needs an Ascend A2, A3 or 950 and a 16-bit --dtype; unset it"
                )
            return stored in _CHOICES[self.fp8_int4]
        if not self.on_ascend:
            int8_zeros = stored.bits == 8 and stored.zero_points
            turned = stored.rotation and not self.rotates_experts
            unserved = stored.floating or turned or int8_zeros  # By vLLM's kernels.
            return experts and self.device == "cuda" and bool(unserved)
        if experts and not takes_experts(self.chip, stored):
            return True
        if self.chip in self.int8_on and dtype.itemsize == 2:
            return True
        if self.fp8_int4 is not None:  # Neither of its schemes has a fast kernel on A2 and A3.
            return dtype.itemsize == 2 and self.chip in ("A2", "A3")
        # The one floating-point scheme that an NPU multiplies as it is stored.
        return stored.floating and (experts or (self.chip, stored) != ("950", FP8))


def takes_experts(chip: str, scheme: Scheme) -> bool:
    """The 310P has one operator for quantized experts, and the 950's takes no groups of 16."""
    return scheme.unrotated == W8A8 if chip == "310P" else (chip, scheme.group) != ("950", 16)


def options_for(chip: str, layout: Layout | None, asked: Settings) -> Options:
    """For a checkpoint that this plugin loads. `layout` is None for a dense one."""
    options = Options(
        chip,
        int8_weights=bool(asked.weights or not layout),
        int4_experts=asked.weights == "int4",
        int8_activations=bool(asked.activations),
        int8_on=layout.int8_on if layout and os.environ.get(VARIABLE) != "none" else (),
    )
    if layout and layout.method == METHOD:
        return replace(options, fp8_int4=_requested_int8(options.on_ascend))
    return options


def _requested_int8(on_ascend: bool) -> str:
    value = os.environ.get(VARIABLE, "")
    if value not in _CHOICES:
        raise InputError(f"{VARIABLE} is {value!r}; set it to none, fp8 or all, or unset it")
    if _CHOICES[value] and not on_ascend:
        raise InputError(f"{VARIABLE} is for Ascend NPUs only; unset it")
    return value
