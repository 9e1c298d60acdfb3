"""Which kernel each format takes on a device, how exact it is there, and how fast."""

import contextlib
import functools
import statistics
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from importlib import util

import torch
from torch.nn import functional

from vllm_ext_ascend.diagnostics import timing
from vllm_ext_ascend.kernels import Kernel, Matmul, selection
from vllm_ext_ascend.kernels.check import check, describe
from vllm_ext_ascend.kernels.cuda.vllm_kernel import without_an_engine
from vllm_ext_ascend.kernels.reference import Reference
from vllm_ext_ascend.kernels.samples import sample_weight
from vllm_ext_ascend.weights.fp8_int4 import INT4
from vllm_ext_ascend.weights.scheme import FP8, INT8, ROTATIONS, W4A8, W8A8, Scheme, rotated

ROWS, COLUMNS = 4096, 2048
FORMATS = {
    "int4 g128": Scheme(4, 128),
    "int4 g64": Scheme(4, 64),
    "W8A16": INT8,
    "W8A8": W8A8,
    "rotated W8A8": replace(W8A8, rotation=ROTATIONS[-1]),
    "W4A8": replace(W4A8, rotation=ROTATIONS[-1]),
    # The two of `fp8_int4`.
    "int4": INT4,
    "FP8": FP8,
}
_CPU_TOKENS, _DEVICE_TOKENS = (1, 16, 128), (1, 8, 64, 512)
_TURNS, _TURN_SECONDS = 3, 0.04


@dataclass
class Finding:
    """A row of `doctor --json`, where `kernel` names the format and `route` its kernel.

    `speed` is the dense time over ours, and `error` is that of the kernel's check.
    """

    kernel: str
    tokens: int
    route: str
    error: float | None
    speed: float | None
    problem: str | None


def survey(device: torch.device, dtype: torch.dtype, problems: list[str]) -> Iterator[Finding]:
    """Add each fault to `problems`, and go on."""
    if problem := selection.tuned(device).problem:
        problems.append(f"no tuned kernels: {problem}")
    dense = timing.pool([torch.randn(ROWS, COLUMNS).to(dtype)], device)
    as_served = device.type == "cuda" and util.find_spec("vllm")
    with without_an_engine(dtype) if as_served else contextlib.nullcontext():
        for name, scheme in FORMATS.items():
            scheme = rotated(scheme, ROWS, COLUMNS) if scheme.rotation else scheme
            matmul = Matmul(scheme, ROWS, COLUMNS, dtype, dtype)
            kernel, error = _first_sound(matmul, device, problems)
            packed = timing.pool(kernel.prepare(sample_weight(matmul).to(device)), device)
            for tokens in _CPU_TOKENS if device.type == "cpu" else _DEVICE_TOKENS:
                finding = Finding(name, tokens, kernel.variant(tokens), error, None, None)
                try:
                    finding.speed = _speed(kernel, tokens, packed, dense)
                except Exception as cause:  # A failed capture, say. The others still matter.
                    finding.problem = describe(cause)
                    problems.append(f"{name} on {tokens} tokens: {finding.problem}")
                yield finding
            _first_sound(matmul, device, problems, experts=True)


def fastest(findings: Sequence[Finding]) -> dict[int, str]:
    """Name the fastest format for each number of tokens."""
    best: dict[int, tuple[float, str]] = {}
    for found in findings:
        so_far = best.get(found.tokens, (1.0, "dense"))
        best[found.tokens] = max(so_far, (found.speed or 0.0, found.kernel))
    return {tokens: name for tokens, (_, name) in best.items()}


def _first_sound(
    matmul: Matmul, device: torch.device, problems: list[str], experts: bool = False
) -> tuple[Kernel, float | None]:
    classes: list[type[Kernel]] = [*selection.candidates(matmul, device, experts), Reference]
    for kind in classes:
        kernel = kind(matmul, device)
        if experts and kind is Reference:
            return kernel, None
        error, problem = check(kernel, experts)
        if not problem:
            break
        selection.require_working(device, kind.name, problem)
        what = f"{matmul.scheme}{' experts' * experts}"
        problems.append(f"the {kind.name} kernel failed its check for {what}: {problem}")
    return kernel, error


def _speed(
    kernel: Kernel, tokens: int, packed: list[timing.Operands], dense: list[timing.Operands]
) -> float:
    x = torch.randn(tokens, COLUMNS).to(kernel.matmul.dtype).to(kernel.device)
    works = (
        timing.over(dense, functools.partial(functional.linear, x)),
        timing.over(packed, lambda *operands: kernel.apply(x, operands, None)),
    )
    turns = [[_seconds(work, kernel.device) for work in works] for _ in range(_TURNS)]
    return statistics.median(theirs / mine for theirs, mine in turns)


def _seconds(work: timing.Work, device: torch.device) -> float:
    runs, start = 0, time.perf_counter()
    while not runs or time.perf_counter() - start < _TURN_SECONDS:
        work.run()
        torch.get_device_module(device).synchronize()
        runs += 1
    return (time.perf_counter() - start) / runs / work.calls
