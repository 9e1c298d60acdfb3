"""What `quantize` would write, and which kernels would serve it."""

import contextlib
import re
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from vllm_ext_ascend.constants import METHOD
from vllm_ext_ascend.kernels import Matmul, ascend
from vllm_ext_ascend.kernels.ascend.chips import assumed
from vllm_ext_ascend.kernels.reference import Reference
from vllm_ext_ascend.kernels.rotating import fitted
from vllm_ext_ascend.planning.chips import CHIPS
from vllm_ext_ascend.planning.options import Options
from vllm_ext_ascend.quantizer.job import Job
from vllm_ext_ascend.quantizer.plan import Plan, Unit, units_of
from vllm_ext_ascend.quantizer.recipe import Calibration, Recipe
from vllm_ext_ascend.quantizer.report import kind_of
from vllm_ext_ascend.quantizer.sizes import file_bytes, matrix_bytes, readable
from vllm_ext_ascend.quantizer.source import Source
from vllm_ext_ascend.weights.conversion import scale_dtype

_META = torch.device("meta")


def describe(
    model: str, revision: str | None, recipe: Recipe, calibration: Calibration | None
) -> Iterator[str]:
    source = Source(model, revision)
    job = Job(source, recipe, calibration)
    with tempfile.TemporaryDirectory() as scratch:
        targets = job.plan(Path(scratch))
    size, dense = file_bytes(source, targets), file_bytes(source, {})
    yield f"It would take {readable(size)}, {size / dense:.3f} of {readable(dense)} dense."
    kinds: dict[str, list[Unit]] = defaultdict(list)
    for unit in units_of(source.matrices):
        kinds[kind_of(unit[0], targets[unit[0]]) if unit[0] in targets else "dense"].append(unit)
    for kind, units in kinds.items():
        matrices = [matrix for unit in units for matrix in unit]
        held = sum(matrix_bytes(source, matrix, targets.get(matrix)) for matrix in matrices)
        yield f"\n{len(matrices)} × {kind}, {readable(held)}"
        yield from (f"  {line}" for line in _modules(units))
        for chip in () if kind == "dense" else [recipe.chip] if recipe.chip else CHIPS:
            kernels = dict.fromkeys(_kernel(job, chip, unit, targets) for unit in units)
            yield f"  On {chip}: {'; '.join(kernels)}"
    yield ""
    if job.smooths:
        yield "Smoothing may leave a few more layers dense."
    yield from filter(None, [*job.notes, job.caveat(targets), "Nothing was written."])


def _modules(units: Sequence[Unit]) -> Iterator[str]:
    """Name each module once, with the numbers of its layers."""
    layers: dict[str, list[int]] = defaultdict(list)
    for unit in units:
        for name in [unit[0].expert[0]] if unit[0].expert else (m.module for m in unit):
            numbers = layers[re.sub(r"\.\d+\.", ".N.", name, count=1)]
            numbers += map(int, re.findall(r"\.(\d+)\.", name)[:1])
    for name, numbers in layers.items():
        firsts = sorted(n for n in numbers if n - 1 not in numbers)
        lasts = sorted(n for n in numbers if n + 1 not in numbers)
        runs = [f"{a}-{b}" if a < b else str(a) for a, b in zip(firsts, lasts, strict=True)]
        yield f"{name} for N = {', '.join(runs)}" if runs else name


def _kernel(job: Job, chip: str, unit: Unit, targets: Plan) -> str:
    """Say what one rank would take, if the kernel passes its check on the device."""
    first, target = unit[0], targets[unit[0]]
    if first.is_table:
        return "a lookup of rows"
    rows = 2 * first.rows if first.expert else sum(matrix.rows for matrix in unit)
    on_ascend = chip not in ("cpu", "cuda")
    fp8_int4 = "" if job.recipe.scheme == METHOD else None
    options = Options(chip, fp8_int4=fp8_int4, int8_on=job.int8_on)
    dtype = torch.float16 if chip == "310P" else torch.bfloat16
    with assumed(chip) if on_ascend else contextlib.nullcontext():
        hold = options.experts if first.expert else options.linear
        scheme = hold(target.scheme, rows, first.columns, dtype)
        matmul = Matmul(scheme, rows, first.columns, dtype, scale_dtype(scheme, dtype))
        if on_ascend:
            kinds = (fitted(kind, matmul) for kind in ascend.kernels(_META))
            taking = (
                k for k in kinds if (k.takes_experts if first.expert else k.takes)(matmul, _META)
            )
            if (kind := next(taking, None if first.expert else Reference)) is None:
                return 'no kernel, unless it is served with "weights": "int8"'
            name = f"the {kind.name} kernel"
        else:
            name = "the cpu kernel" if chip == "cpu" else "the kernel that vLLM picks for the GPU"
    if scheme == target.scheme:
        return name
    return f"{name}, once converted to {'rotated ' * bool(scheme.rotation)}int8"
