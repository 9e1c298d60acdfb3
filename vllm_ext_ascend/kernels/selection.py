"""Choose a kernel for each matmul once, and use none before it has passed its check."""

import functools
import importlib
import os
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from vllm_ext_ascend.errors import InputError
from vllm_ext_ascend.kernels import ascend
from vllm_ext_ascend.kernels.ascend.chips import assumed
from vllm_ext_ascend.kernels.ascend.w4a8 import W4A8Kernel
from vllm_ext_ascend.kernels.base import Kernel, Matmul
from vllm_ext_ascend.kernels.check import check, describe
from vllm_ext_ascend.kernels.reference import Reference
from vllm_ext_ascend.kernels.rotating import fitted
from vllm_ext_ascend.logs import logger
from vllm_ext_ascend.planning.chips import ASCEND
from vllm_ext_ascend.weights.conversion import scale_dtype
from vllm_ext_ascend.weights.scheme import W4A8, W8A8, Scheme

PACKAGES = {
    "cpu": "vllm_ext_ascend.kernels.cpu",
    "cuda": "vllm_ext_ascend.kernels.cuda",
    "npu": "vllm_ext_ascend.kernels.ascend",
}
SKIP_VARIABLE = "EXT_ASCEND_SKIP_KERNELS"
# By `Kernel.key`, which is how a compiled graph names a kernel.
SELECTED: dict[str, Kernel] = {}


class Tuned(NamedTuple):
    """A device's own kernels, best first, or why it has none."""

    kernels: Sequence[type[Kernel]]
    problem: str | None = None


@functools.cache
def tuned(device: torch.device) -> Tuned:
    try:
        if device.type not in PACKAGES:
            raise RuntimeError("the plugin has none for this kind of device")
        return Tuned(importlib.import_module(PACKAGES[device.type]).kernels(device))
    except (ImportError, OSError, RuntimeError) as error:
        logger.warning("No tuned kernels on %s, so the slower portable one runs: %s", device, error)
        return Tuned((), str(error))


def is_skipped(kernel: str) -> bool:
    return kernel in (name.strip().lower() for name in os.environ.get(SKIP_VARIABLE, "").split(","))


def candidates(
    matmul: Matmul, device: torch.device, experts: bool = False, repack: bool = True
) -> Iterator[type[Kernel]]:
    kinds = [kind for kind in tuned(device).kernels if repack or not kind.repacks]
    return _taking(kinds, matmul, experts)


def _taking(kinds: Sequence[type[Kernel]], matmul: Matmul, experts: bool) -> Iterator[type[Kernel]]:
    for kind in (fitted(kind, matmul) for kind in kinds):
        if not (is_skipped(kind.name) or kind.refusal(matmul, experts=experts)):
            yield kind


@functools.cache
def select(
    matmul: Matmul, device: torch.device, *, experts: bool = False, repack: bool = True
) -> Kernel:
    """Return the best kernel that passes its check. It cannot run in a graph capture.

    With `experts`, it is one for stacked weights. Without `repack`, its `prepare` is cheap.
    """
    for kind in candidates(matmul, device, experts, repack):
        kernel = kind(matmul, device)
        if not (problem := check(kernel, experts).problem):
            break
        require_working(device, kernel.name, problem)
        report_failure(kernel.name, str(matmul.scheme), device, problem)
    else:
        kernel = Reference(matmul, device)
        if reasons := refusals(matmul, device, experts):
            logger.info("%s takes the portable kernel. %s", matmul, reasons)
    logger.debug("%s on %s takes the %s kernel", matmul, device, kernel.name)
    return SELECTED.setdefault(kernel.key, kernel)


def refusals(matmul: Matmul, device: torch.device, experts: bool = False) -> str:
    """Say why each of a device's own kernels does not take a matmul."""
    names: dict[str, dict[str, None]] = {}
    for kind in tuned(device).kernels:
        if reason := fitted(kind, matmul).refusal(matmul, experts=experts):
            names.setdefault(reason, {})[kind.name] = None
    return "; ".join(f"{', '.join(each)}: {reason}" for reason, each in names.items())


def expected_kernel(
    chip: str, dtype: torch.dtype, *matrices: tuple[Scheme, int, int], experts: bool = False
) -> str | None:
    """Name what a chip that need not be here would select, if each kernel passed its check.

    It is for the first of the `matrices`, each a scheme with its rows and columns. The others are
    those of the same `experts`, since vllm-ascend takes either all or none.
    """
    if chip not in ASCEND:
        return "cpu" if chip == "cpu" else "the kernel that vLLM picks for the GPU"
    matmuls = [Matmul(*matrix, dtype, scale_dtype(matrix[0], dtype)) for matrix in matrices]
    schemes, device = {each.scheme.unrotated for each in matmuls}, torch.device("meta")
    with assumed(chip):
        int4 = schemes == {W4A8} and all(map(W4A8Kernel.takes_unpadded, matmuls))
        if experts and chip != "310P" and (int4 or schemes == {W8A8}):
            return f"vllm-ascend's {'W4A8' if int4 else 'W8A8'}"
        taking = _taking(ascend.kernels(device), matmuls[0], experts)
        return next((kind.name for kind in taking), None if experts else Reference.name)


def require_working(device: torch.device, kernel: str, problem: str) -> None:
    """Unlike a refused call, a fault on the device fails every later call of the process."""
    try:
        torch.ones(1, device=device).cpu()
        torch.get_device_module(device).synchronize()
    except RuntimeError as error:
        raise InputError(
            f"the {kernel} kernel failed its check ({problem}), and left {device} unusable "
            f"({describe(error)}); start again with {SKIP_VARIABLE}='{kernel}'"
        ) from error


@functools.cache
def report_failure(kernel: str, scheme: str, device: torch.device, problem: str) -> None:
    logger.warning(
        "The %s kernel failed its check for %s on %s, so a slower one takes its place: %s. Please "
        "send us the file that `vllm-ext-ascend report` writes",
        *(kernel, scheme, device, problem),
    )


def active() -> list[Kernel]:
    """Return the kernels that this process has chosen."""
    return list(SELECTED.values())
