"""Write a quantized checkpoint, a shard at a time."""

import math
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from tqdm import tqdm

from vllm_ext_ascend.constants import METHOD
from vllm_ext_ascend.files.disk import refuse_existing, staged, write_json
from vllm_ext_ascend.files.shards import INDEX
from vllm_ext_ascend.quantizer.calibration import Calibrated
from vllm_ext_ascend.quantizer.experts import Matrix
from vllm_ext_ascend.quantizer.job import Job
from vllm_ext_ascend.quantizer.plan import Target
from vllm_ext_ascend.quantizer.recipe import Calibration, Recipe
from vllm_ext_ascend.quantizer.report import Report
from vllm_ext_ascend.quantizer.rounding import relative_error, round_matrix
from vllm_ext_ascend.quantizer.source import Source
from vllm_ext_ascend.quantizer.writers import WEIGHTS_KEY


def quantize(
    model: str,
    output: Path,
    revision: str | None = None,
    calibration: Calibration | None = None,
    **asked: Any,
) -> Report:
    """`asked` are the fields of a `Recipe`."""
    recipe = Recipe(**asked)
    refuse_existing(output)
    source = Source(model, revision)
    job, report = Job(source, recipe, calibration), Report(recipe.scheme)

    def convert(name: str) -> dict[str, torch.Tensor]:
        tensor = calibrated.tensor(name)
        tensor = source.read(name) if tensor is None else tensor
        tensors: dict[str, torch.Tensor] = {}
        for matrix in filter(targets.__contains__, source.matrices_in[name]):
            original, target = matrix.cut_from(tensor), targets[matrix]
            weight = calibrated.weight(matrix) or round_matrix(
                original, target.scheme, target.dtype, target.one_scale
            )
            report.add(
                matrix, target, calibrated.errors.get(matrix) or relative_error(original, weight)
            )
            tensors |= writer.tensors(matrix, weight)
        return tensors or {name: tensor}

    with staged(output) as stage:
        stage.mkdir()
        with tempfile.TemporaryDirectory(dir=stage) as scratch:
            targets = job.plan(Path(scratch))
            calibrated = Calibrated(targets, Path(scratch))
            report.calibration = job.calibrate(calibrated)
            report.notes += [*job.notes, *(calibrated.remarks() if report.calibration else ())]
            writer = job.writer(targets)
            report.caveat = job.caveat(targets)
            _write_shards(source, convert, stage, report)
        side_files = job.side_files
        side_files.copy_to(stage)
        card = next((name for name in side_files.copied if name.lower() == "readme.md"), None)
        report.note_in_card(stage / (card or "README.md"), model)
        # Last, so that not even the staging folder of a killed run looks like a model.
        side_files.config.pop(WEIGHTS_KEY, None)
        write_json(stage / "config.json", side_files.config | writer.config())
    report.notes += _remarks(source, targets, recipe, side_files.left_out)
    return report


def _write_shards(
    source: Source, convert: Callable[[str], dict[str, torch.Tensor]], folder: Path, report: Report
) -> None:
    sizes = {name: math.prod(header.shape) for name, header in source.headers.items()}
    shard_of: dict[str, str] = {}
    names: dict[str, list[str]] = defaultdict(list)
    for name in source.headers:
        names[source.shard_of[name]].append(name)
    with tqdm(
        total=sum(sizes.values()), desc="Quantizing", unit=" weights", unit_scale=True
    ) as progress:
        for shard in source.checkpoint.shards:
            tensors: dict[str, torch.Tensor] = {}
            for name in names[shard]:
                tensors |= convert(name)
                progress.update(sizes[name])
            report.bytes_before += (source.folder / shard).stat().st_size
            if tensors:
                # vLLM takes a folder with a file of that name for one in Mistral's own format.
                path = folder / shard.replace("consolidated", "model")
                save_file(tensors, path, {"format": "pt"})
                report.bytes_after += path.stat().st_size
                shard_of |= dict.fromkeys(tensors, path.name)
    if set(shard_of.values()) != {"model.safetensors"}:
        index = {"metadata": {"total_size": report.bytes_after}, "weight_map": shard_of}
        write_json(folder / INDEX, index)


def _remarks(
    source: Source, targets: Mapping[Matrix, Target], recipe: Recipe, left_out: Sequence[str]
) -> Iterator[str]:
    if left_out:
        more = f" and {len(left_out) - 20} more" * (len(left_out) > 20)
        yield f"Not copied, as serving does not need them: {', '.join(left_out[:20])}{more}"
    if source.family is None:
        yield (
            "Transformers does not have this model, so its layers were told apart by name, "
            "and a missing tensor may have gone unnoticed."
        )
    if formats := sorted({f"FP{module.scheme.bits}" for module in source.encoded.values()}):
        yield f"The source is in {' and '.join(formats)}, so these errors add to its own."
    total = sum(math.prod(header.shape) for header in source.headers.values())
    dense = 1 - sum(matrix.rows * matrix.columns for matrix in targets) / total
    experts = [matrix for matrix in source.matrices if matrix.expert]
    if recipe.scheme == METHOD and experts:
        share = sum(matrix.rows * matrix.columns for matrix in experts) / total
        yield (
            f"{dense:.0%} of the weights stay dense: {METHOD} leaves routed experts as they are, "
            f"and they are {share:.0%} of this model. --scheme w4a16 compresses them."
        )
    elif dense > 0.5 and not recipe.max_size:
        yield (
            f"{dense:.0%} of the weights stay dense: heads, tables, and whatever is kept or is no "
            "linear layer that vLLM can compress."
        )
