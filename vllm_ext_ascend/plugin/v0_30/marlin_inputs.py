"""Refuse negative scales where Marlin rounds its inputs to int8.

It then holds each group's scale as an unsigned integer. This plugin's quantizer and others give
int4 scales of either sign, so that a group's largest weight can use the code -8.
"""

from collections.abc import Callable
from typing import Any

from vllm_ext_ascend.errors import InputError


def check_scales(original: Callable[..., None], method: Any, layer: Any) -> None:
    """`method` is Marlin's linear kernel, or the method for experts, which may have another."""
    grouped = getattr(method, "config", method).group_size != -1
    if grouped and getattr(method, "is_marlin", True):
        scales = (t for name, t in layer.named_parameters(recurse=False) if "scale" in name)
        if any((tensor < 0).any() for tensor in scales):
            raise InputError(
                "the checkpoint has negative scales, which Marlin misreads with int8 inputs; "
                "unset VLLM_MARLIN_INPUT_DTYPE"
            )
    original(method, layer)
