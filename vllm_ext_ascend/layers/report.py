"""Say which kernel each kind of layer took, in the log and in the compile cache's key."""

import functools
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace

import torch
from vllm.config import get_current_vllm_config_or_none

from vllm_ext_ascend.kernels import Kernel, Matmul
from vllm_ext_ascend.logs import logger
from vllm_ext_ascend.weights.scheme import Scheme


def report(
    name: str,
    stored: str,
    kernel: Kernel,
    held: Sequence[torch.Tensor],
    weights: int,
    scheme: Scheme | None = None,
) -> None:
    """`held` are the tensors in which the layer `name` holds this many `weights`.

    `scheme` is given by a layer that rotates its inputs itself.
    """
    matmul = replace(kernel.matmul, scheme=scheme or kernel.matmul.scheme)
    report_held(name, stored, f"the {kernel.label}", matmul, held, weights)
    # A graph that was compiled for other kernels has other operands.
    if (config := get_current_vllm_config_or_none()) and config.model_config:
        hf_config = config.model_config.hf_config
        known = getattr(hf_config, "ext_ascend_kernels", [])
        hf_config.ext_ascend_kernels = sorted({*known, f"{kernel.name}: {matmul}"})


def report_held(
    name: str, stored: str, kernel: str, matmul: Matmul, held: Iterable[torch.Tensor], weights: int
) -> None:
    share = sum(tensor.nbytes for tensor in held) / (weights * matmul.dtype.itemsize)
    scheme = _held_as(stored, matmul.scheme)
    _log_once(f"{_kind(name)}: {scheme} on {kernel} kernel, {share:.3f} of its dense bytes")


def report_experts(name: str, stored: str, scheme: Scheme, backend: str) -> None:
    _log_once(f"{_kind(name)}: {_held_as(stored, scheme)} on vLLM's {backend} kernel")


def report_unrotated(name: str, obstacle: str) -> None:
    _log_once(f"{_kind(name)}: not on Humming, and so not rotated, since {obstacle}")


def report_expanded(name: str, stored: str) -> None:
    _log_once(f"{_kind(name)}: {stored} expanded, since vLLM's model needs it dense")


def _held_as(stored: str, scheme: Scheme) -> str:
    kept = stored in (str(scheme), str(scheme.weights))
    return str(scheme) if kept else f"{stored} rounded to {scheme}"


def _kind(name: str) -> str:
    return re.sub(r"^.*\.\d+\.", "", name)


@functools.cache
def _log_once(line: str) -> None:
    logger.info("Layer %s", line)
