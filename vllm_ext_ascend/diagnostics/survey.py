"""Which kernel each format takes on a device, how exact it is there, and how fast."""

import contextlib
import functools
import statistics
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from importlib import util
from typing import Any

import torch
from torch.nn import functional

from vllm_ext_ascend.diagnostics import timing
from vllm_ext_ascend.kernels import Kernel, Matmul, selection
from vllm_ext_ascend.kernels.ascend.chips import chip
from vllm_ext_ascend.kernels.ascend.expert_layer import ExpertLayer, as_first
from vllm_ext_ascend.kernels.ascend.quant import Quant
from vllm_ext_ascend.kernels.check import check, describe
from vllm_ext_ascend.kernels.cuda.vllm_kernel import without_an_engine
from vllm_ext_ascend.kernels.reference import Reference
from vllm_ext_ascend.kernels.rotating import shared_rotation
from vllm_ext_ascend.kernels.samples import sample_weight
from vllm_ext_ascend.planning.options import Options
from vllm_ext_ascend.weights.fp8_int4 import INT4
from vllm_ext_ascend.weights.scheme import ASCEND_ROTATION, FP8, INT8, W4A8, W8A8, Scheme
from vllm_ext_ascend.weights.weight import QuantizedWeight

ROWS, COLUMNS = 4096, 4096  # Qwen3-8B's o_proj.
# One of four ranks' share of a layer of Qwen3-30B-A3B. Each token takes `PICKS` of them.
EXPERTS, PICKS, HIDDEN, INNER = 32, 8, 2048, 768
FORMATS = {
    "int4 g128": Scheme(4, 128),
    "int4 g64": Scheme(4, 64),
    "W8A16": INT8,
    "W8A8": W8A8,
    "rotated W8A8": replace(W8A8, rotation=ASCEND_ROTATION),
    "W4A8": replace(W4A8, rotation=ASCEND_ROTATION),
    # The two of `fp8_int4`.
    "int4": INT4,
    "FP8": FP8,
}
BLOCKS = {f"block {block}": replace(W8A8, rotation=block) for block in (128, 256, 512, 1024)}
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
    as_served = device.type == "cuda" and util.find_spec("vllm")
    with without_an_engine(dtype) if as_served else contextlib.nullcontext():
        yield from _linears(FORMATS, device, dtype, problems)
        for scheme in FORMATS.values():
            _first_sound(Matmul(scheme, ROWS, COLUMNS, dtype, dtype), device, problems, True)


def of_ascend(device: torch.device, dtype: torch.dtype, problems: list[str]) -> Iterator[Finding]:
    """Time rotated W8A8 in each block, and a layer of experts. Other devices yield nothing."""
    if Quant not in selection.tuned(device).kernels:
        return
    yield from _linears(BLOCKS, device, dtype, problems)
    shapes = (2 * INNER, HIDDEN), (HIDDEN, INNER)
    stacks = [torch.randn(shape).to(dtype).T.expand(EXPERTS, -1, -1) for shape in shapes]
    dense = timing.pool(lambda: [stack.contiguous().to(device) for stack in stacks])
    for name, int4 in (("W8A8 experts", None), ("int8 experts", False), ("int4 experts", True)):
        options = Options(chip(), int4_experts=bool(int4))
        schemes = [options.experts(None, *shape, dtype, shape is shapes[1]) for shape in shapes]
        matmuls = [
            Matmul(W8A8 if int4 is None else scheme, *shape, dtype, dtype)
            for scheme, shape in zip(schemes, shapes, strict=True)
        ]
        sound = [_first_sound(matmul, device, problems, experts=True) for matmul in matmuls]
        if not all(error for _, error in sound):
            continue
        packed = timing.pool(functools.partial(_stacks, [kernel for kernel, _ in sound]))
        turns = [m.scheme.rotation and shared_rotation(m.scheme, dtype, device) for m in matmuls]
        for tokens in _token_counts(device):
            x = torch.randn(tokens, HIDDEN).to(device, dtype)
            ids = torch.rand(tokens, EXPERTS).topk(PICKS).indices.to(device, torch.int32)
            calls = (functools.partial(_experts, x, ids, each) for each in ([None] * 2, turns))
            error = max(error or 0 for _, error in sound)
            found = Finding(name, tokens, "vllm-ascend's", error, None, None)
            yield _timed(found, [*zip((dense, packed), calls, strict=True)], problems)


def _stacks(both: Sequence[Kernel]) -> list[torch.Tensor]:
    up, down = (
        kernel.prepare_experts(sample_weight(kernel.matmul, EXPERTS).to(kernel.device))
        for kernel in both
    )
    return [*as_first(up), *down]


def _experts(x: torch.Tensor, ids: torch.Tensor, rotations: Any, *both: torch.Tensor) -> object:
    return ExpertLayer(both[: len(both) // 2], both[len(both) // 2 :], rotations)(x, ids)


def _linears(
    formats: Mapping[str, Scheme], device: torch.device, dtype: torch.dtype, problems: list[str]
) -> Iterator[Finding]:
    matrix = torch.randn(ROWS, COLUMNS).to(dtype)
    dense = timing.pool(lambda: [matrix.to(device, copy=True)])
    for name, scheme in formats.items():
        kernel, error = _first_sound(Matmul(scheme, ROWS, COLUMNS, dtype, dtype), device, problems)
        packed = timing.pool(functools.partial(prepared, kernel, sample_weight(kernel.matmul)))
        for tokens in _token_counts(device):
            x = torch.randn(tokens, COLUMNS).to(dtype).to(device)
            calls = functools.partial(functional.linear, x), functools.partial(_apply, kernel, x)
            found = Finding(name, tokens, kernel.variant(tokens), error, None, None)
            yield _timed(found, [*zip((dense, packed), calls, strict=True)], problems)


def prepared(kernel: Kernel, weight: QuantizedWeight) -> timing.Operands:
    return kernel.prepare(weight.to(kernel.device, copy=True))


def _apply(kernel: Kernel, x: torch.Tensor, *operands: torch.Tensor) -> torch.Tensor:
    return kernel.apply(x, operands, None)


def _token_counts(device: torch.device) -> Sequence[int]:
    return _CPU_TOKENS if device.type == "cpu" else _DEVICE_TOKENS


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


def _timed(found: Finding, dense_and_ours: Sequence[Any], problems: list[str]) -> Finding:
    """Each side is a pool of operands, and what to call on them."""
    device = dense_and_ours[0][0][0][0].device
    try:
        works = [timing.over(*side) for side in dense_and_ours]
        turns = [[_seconds(work, device) for work in works] for _ in range(_TURNS)]
        found.speed = statistics.median(theirs / mine for theirs, mine in turns)
    except Exception as cause:  # A failed capture, say. The others still matter.
        found.problem = describe(cause)
        problems.append(f"{found.kernel} on {found.tokens} tokens: {found.problem}")
    return found


def _seconds(work: timing.Work, device: torch.device) -> float:
    runs, start = 0, time.perf_counter()
    while not runs or time.perf_counter() - start < _TURN_SECONDS:
        work.run()
        torch.get_device_module(device).synchronize()
        runs += 1
    return (time.perf_counter() - start) / runs / work.calls
