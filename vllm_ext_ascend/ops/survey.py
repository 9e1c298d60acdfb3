"""Which route each kernel takes on a device, how exact it is there, and how fast."""

import functools
import statistics
import time
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch.nn import functional

from vllm_ext_ascend import ops
from vllm_ext_ascend.ops import probe, timing
from vllm_ext_ascend.ops.formats import Form

ROWS, COLUMNS = 4096, 2048
# Enough to reach every route of the device.
_CPU_TOKENS, _DEVICE_TOKENS = (1, 64), (1, 32, 128, 1024)
_TURNS, _TURN_SECONDS = 3, 0.05


@dataclass
class Finding:
    """`speed` is the dense time over ours, and `error` is that of `probe.Outcome`."""

    kernel: str
    tokens: int
    route: str
    error: float | None
    speed: float | None
    problem: str | None


def survey(device: torch.device, dtype: torch.dtype) -> Iterator[Finding]:
    backend = ops.backend_for(device)
    dense = timing.pool([torch.randn(ROWS, COLUMNS).to(dtype)], device)
    for form in Form:
        if form is Form.INT8 and not any(route.form is form for route in backend.routes):
            continue
        packed = timing.pool(timing.random_matrix(form, ROWS, COLUMNS, dtype), device)
        for tokens in _CPU_TOKENS if device.type == "cpu" else _DEVICE_TOKENS:
            route = backend.route(form, tokens, ROWS, COLUMNS, dtype)
            error, problem = backend.check(dtype).get(route) or probe.check(route, device, dtype)
            finding = Finding(form.value, tokens, route.name, error, None, problem)
            try:
                finding.speed = _speed(form, tokens, packed, dense)
            except Exception as cause:  # A failed capture, say. The other kernels still matter.
                finding.problem = probe.describe(cause)
            yield finding


def _speed(
    form: Form, tokens: int, packed: list[timing.Operands], dense: list[timing.Operands]
) -> float:
    (sample,) = dense[0]
    if form is Form.TABLE:
        ids = torch.randint(ROWS, (tokens,)).to(sample.device)
        ours = functools.partial(ops.embedding, ids, dtype=sample.dtype)
        rival = functools.partial(functional.embedding, ids)
    else:
        x = torch.randn(tokens, COLUMNS).to(sample.dtype).to(sample.device)
        ours = functools.partial(ops.linear, x, int4=form is Form.INT4)
        rival = functools.partial(functional.linear, x)
    works = timing.over(dense, rival), timing.over(packed, ours)
    turns = [[_seconds(work, sample.device) for work in works] for _ in range(_TURNS)]
    return statistics.median(theirs / mine for theirs, mine in turns)


def _seconds(work: timing.Work, device: torch.device) -> float:
    runs, start = 0, time.perf_counter()
    while not runs or time.perf_counter() - start < _TURN_SECONDS:
        work.run()
        torch.get_device_module(device).synchronize()
        runs += 1
    return (time.perf_counter() - start) / runs / work.calls
