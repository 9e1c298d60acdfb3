"""What `quantize` would write, and which kernels would serve it."""

import re
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from vllm_ext_ascend.cli._detect import assumed_device
from vllm_ext_ascend.kernels.selection import expected_kernel
from vllm_ext_ascend.planning.chips import ASCEND, CHIPS
from vllm_ext_ascend.planning.loader import choose_loader
from vllm_ext_ascend.planning.options import Options, options_for
from vllm_ext_ascend.planning.stored import Stored
from vllm_ext_ascend.quantizer.job import Job
from vllm_ext_ascend.quantizer.plan import Plan, Unit, units_of
from vllm_ext_ascend.quantizer.recipe import Calibration, Recipe
from vllm_ext_ascend.quantizer.report import kind_of
from vllm_ext_ascend.quantizer.sizes import file_bytes, matrix_bytes, readable
from vllm_ext_ascend.quantizer.source import Source
from vllm_ext_ascend.settings import Settings


def describe(
    model: str, revision: str | None, recipe: Recipe, calibration: Calibration | None
) -> Iterator[str]:
    source = Source(model, revision)
    job = Job(source, recipe, calibration)
    with tempfile.TemporaryDirectory() as scratch:
        targets = job.plan(Path(scratch))
    size, dense = file_bytes(source, targets), file_bytes(source, {})
    yield f"It would take {readable(size)}, {size / dense:.3f} of {readable(dense)} dense."
    declared = job.writer(targets).config()["quantization_config"]
    written = Stored(source.config, declared, dict, imagine=lambda: source.headers)
    chips = {chip: _options(written, chip) for chip in ([recipe.chip] if recipe.chip else CHIPS)}
    kinds: dict[str, list[Unit]] = defaultdict(list)
    for unit in units_of(source.matrices):
        kinds[kind_of(unit[0], targets[unit[0]]) if unit[0] in targets else "dense"].append(unit)
    for kind, units in kinds.items():
        matrices = [matrix for unit in units for matrix in unit]
        held = sum(matrix_bytes(source, matrix, targets.get(matrix)) for matrix in matrices)
        yield f"\n{len(matrices)} × {kind}, {readable(held)}"
        yield from (f"  {line}" for line in _modules(units))
        for chip, options in () if kind == "dense" else chips.items():
            host = f"a kernel of {'vllm-ascend' if chip in ASCEND else 'vLLM'}, which loads it"
            kernels = {_kernel(options, unit, targets) if options else host: None for unit in units}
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


def _options(written: Stored, chip: str) -> Options | None:
    """Return None where the plugin would leave the checkpoint to its host."""
    loader = choose_loader(written, assumed_device(chip), Settings())
    return options_for(chip, written.layout, Settings()) if loader.is_plugin else None


def _kernel(options: Options, unit: Unit, targets: Plan) -> str:
    """Say what one rank would take, if the kernel passes its check on the device."""
    first, target = unit[0], targets[unit[0]]
    if first.is_table:
        return "a lookup of rows"
    rows = 2 * first.rows if first.expert else sum(matrix.rows for matrix in unit)
    chip = options.chip
    dtype = torch.float16 if chip == "310P" else torch.bfloat16
    hold = options.experts if first.expert else options.linear
    scheme = hold(target.scheme, rows, first.columns, dtype)
    matrices = [(scheme, rows, first.columns)]
    if first.expert:  # Its second matrix.
        shape = first.columns, first.rows
        matrices.append((options.experts(target.scheme, *shape, dtype, second=True), *shape))
    kernel = expected_kernel(chip, dtype, *matrices, experts=bool(first.expert))
    if kernel is None:
        return 'no kernel, unless it is served with "weights": "int8"'
    name = f"{kernel} kernel" if kernel.startswith("vllm-ascend") else f"the {kernel} kernel"
    name = kernel if chip == "cuda" else name
    if scheme == target.scheme:
        return name
    return f"{name}, once converted to {'rotated ' * bool(scheme.rotation)}int8"
