"""Which chip this is, and what it needs before its first operator."""

import contextlib
from collections.abc import Iterator

import torch

from vllm_ext_ascend.planning.chips import ASCEND

DEVICE_TYPE = "npu"
_ASSUMED: list[str] = []


@contextlib.contextmanager
def assumed(name: str) -> Iterator[None]:
    """Have kernels say what they would take on a chip that need not be here."""
    _ASSUMED.append(name)
    try:
        yield
    finally:
        _ASSUMED.pop()


def chip() -> str:
    if _ASSUMED:
        return _ASSUMED[-1]
    import torch_npu

    version = torch_npu.npu.get_soc_version()
    for name, known in ASCEND.items():
        if version in known.soc_versions:
            return name
    raise RuntimeError(f"SoC version {version} is none of {', '.join(ASCEND)}")


def allow_nz(device: torch.device) -> None:
    """Do as vllm-ascend's runner does. Otherwise a cast to NZ leaves a tensor as it is."""
    if device.type == DEVICE_TYPE:
        import torch_npu

        torch_npu.npu.config.allow_internal_format = True


def turn_jit_off(device: torch.device) -> None:
    """Do as vllm-ascend's worker does. This holds for the whole process.

    By default the 310P compiles an operator for each new shape, and a graph cannot capture that.
    """
    if device.type == DEVICE_TYPE:
        import torch_npu

        if torch_npu.npu.get_soc_version() in ASCEND["310P"].soc_versions:
            torch_npu.npu.set_compile_mode(jit_compile=False)
