"""Write a quantized checkpoint from a dense one, a shard at a time."""

import math
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

import torch
from safetensors.torch import save_file
from tqdm import tqdm

from vllm_ext_ascend.constants import METHOD
from vllm_ext_ascend.files.disk import refuse_existing, staged, write_json
from vllm_ext_ascend.files.shards import INDEX
from vllm_ext_ascend.quantizer.calibration import Calibrated
from vllm_ext_ascend.quantizer.experts import Matrix
from vllm_ext_ascend.quantizer.plan import Target, plan
from vllm_ext_ascend.quantizer.recipe import Calibration, Recipe
from vllm_ext_ascend.quantizer.report import Report
from vllm_ext_ascend.quantizer.rounding import round_matrix
from vllm_ext_ascend.quantizer.side_files import SideFiles
from vllm_ext_ascend.quantizer.source import Source
from vllm_ext_ascend.quantizer.writers import WEIGHTS_KEY, CompressedTensors, Fp8Int4


def quantize(
    model: str,
    output: Path,
    keep: Sequence[str] = (),
    revision: str | None = None,
    *,
    scheme: str = METHOD,
    group_size: int | None = None,
    calibration: Calibration | None = None,
) -> Report:
    recipe = Recipe(scheme, group_size, keep)
    refuse_existing(output)
    source = Source(model, revision)
    targets = plan(source, recipe)
    side_files = SideFiles(source)
    writer = (
        Fp8Int4(source, targets)
        if scheme == METHOD
        else CompressedTensors(source, targets, scheme == "w8a8")
    )
    report = Report(scheme)
    if isinstance(writer, CompressedTensors) and not writer.loads_in_transformers():
        report.caveat = "vLLM serves it, but Transformers 5.14 cannot load all of its layers."

    def convert(name: str) -> dict[str, torch.Tensor]:
        tensor = source.read(name)
        tensors: dict[str, torch.Tensor] = {}
        for matrix in filter(targets.__contains__, source.matrices_in[name]):
            original, target = matrix.cut_from(tensor), targets[matrix]
            weight = calibrated.get(matrix) or round_matrix(
                original, target.scheme, target.dtype, target.one_scale
            )
            report.add(matrix, target, original, weight)
            tensors |= writer.tensors(matrix, weight)
        return tensors or {name: tensor}

    with staged(output) as stage:
        stage.mkdir()
        with tempfile.TemporaryDirectory(dir=stage) as scratch:
            calibrated = Calibrated(targets, Path(scratch))
            if calibration:
                report.calibration_tokens = tokens = calibrated.run(source, calibration)
                report.notes += [calibration.corpus.summary(), *calibrated.remarks(tokens)]
            _write_shards(source, convert, stage, report)
        side_files.copy_to(stage)
        card = next((name for name in side_files.copied if name.lower() == "readme.md"), None)
        report.note_in_card(stage / (card or "README.md"), model)
        # Last, so that not even the staging folder of a killed run looks like a model.
        side_files.config.pop(WEIGHTS_KEY, None)
        write_json(stage / "config.json", side_files.config | writer.config())
    report.notes += _remarks(source, targets, scheme, side_files.left_out)
    return report


def _write_shards(
    source: Source, convert: Callable[[str], dict[str, torch.Tensor]], folder: Path, report: Report
) -> None:
    sizes = {name: math.prod(header.shape) for name, header in source.headers.items()}
    shard_of: dict[str, str] = {}
    with tqdm(
        total=sum(sizes.values()), desc="Quantizing", unit=" weights", unit_scale=True
    ) as progress:
        for shard in source.checkpoint.shards:
            tensors: dict[str, torch.Tensor] = {}
            for name in filter(sizes.__contains__, source.checkpoint.shard_headers(shard)):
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
    source: Source, targets: Mapping[Matrix, Target], scheme: str, left_out: Sequence[str]
) -> Iterator[str]:
    if left_out:
        more = f" and {len(left_out) - 20} more" * (len(left_out) > 20)
        yield f"Not copied, as serving does not need them: {', '.join(left_out[:20])}{more}"
    if source.family is None:
        yield (
            "Transformers does not have this model, so its layers were told apart by name, "
            "and a missing tensor may have gone unnoticed."
        )
    total = sum(math.prod(header.shape) for header in source.headers.values())
    dense = 1 - sum(matrix.rows * matrix.columns for matrix in targets) / total
    experts = [matrix for matrix in source.matrices if matrix.expert]
    if scheme == METHOD and experts:
        share = sum(matrix.rows * matrix.columns for matrix in experts) / total
        yield (
            f"{dense:.0%} of the weights stay dense: {METHOD} leaves routed experts as they are, "
            f"and they are {share:.0%} of this model. --scheme w4a16 compresses them."
        )
    elif dense > 0.5:
        yield (
            f"{dense:.0%} of the weights stay dense: heads, tables, and whatever is kept or is no "
            "linear layer that vLLM can compress."
        )
