"""Write an `fp8_int4` checkpoint from a dense one, a shard at a time."""

import math
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatch
from pathlib import Path

import torch
from safetensors.torch import save_file
from tqdm import tqdm

from vllm_ext_ascend.constants import GROUP_SIZE
from vllm_ext_ascend.errors import InputError
from vllm_ext_ascend.files import hub
from vllm_ext_ascend.files.disk import refuse_existing, staged, write_json
from vllm_ext_ascend.files.shards import INDEX, Checkpoint, Header
from vllm_ext_ascend.files.values import check_values
from vllm_ext_ascend.ops.reference import decode_fp8, decode_int4
from vllm_ext_ascend.quantizer.plan import plan
from vllm_ext_ascend.quantizer.rounding import fp8_scale, to_fp8, to_int4
from vllm_ext_ascend.weights.fp8_int4 import (
    QUANTIZATION_CONFIG,
    Kind,
    declared_quantization,
    is_compressed,
)

# Weights rounded at once: few enough for the scale search to stay in cache.
_BLOCK = 2**18
_TRANSPOSED_MODELS = ("gpt2", "openai-gpt", "imagegpt")


@dataclass
class Report:
    """File sizes, and each compressed matrix's error: |decoded - original| / |original|."""

    bytes_before: int = 0
    bytes_after: int = 0
    errors: dict[Kind, dict[str, float]] = field(default_factory=dict)


def quantize(
    model: str, output: Path, keep: Sequence[str] = (), revision: str | None = None
) -> Report:
    refuse_existing(output)
    source = Checkpoint(model, revision)
    headers = _dense_headers(model, source)
    text = source.config.get("text_config") or source.config
    kinds = plan(headers, text.get("num_hidden_layers"), keep)
    if copy := _tied_copy(source, headers, kinds):
        del headers[copy]
    side_files = _side_files(source.folder)
    report = Report()
    total = sum(math.prod(header.shape) for header in headers.values())
    with (
        staged(output) as stage,
        tqdm(total=total, desc="Quantizing", unit=" weights", unit_scale=True) as progress,
    ):
        stage.mkdir()
        shard_of: dict[str, str] = {}
        for shard in source.shards:
            tensors: dict[str, torch.Tensor] = {}
            for name in filter(headers.__contains__, source.shard_headers(shard)):
                tensors |= _convert(name, source.read(name), kinds.get(name), report)
                progress.update(math.prod(headers[name].shape))
            report.bytes_before += (source.folder / shard).stat().st_size
            if tensors:
                save_file(tensors, stage / shard, {"format": "pt"})
                report.bytes_after += (stage / shard).stat().st_size
                shard_of |= dict.fromkeys(tensors, shard)
        if source.shards != ["model.safetensors"]:
            index = {"metadata": {"total_size": report.bytes_after}, "weight_map": shard_of}
            write_json(stage / INDEX, index)
        for name in side_files:
            (stage / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source.folder / name, stage / name)
        # Last, so that not even the staging folder of a killed run looks like a model.
        config = {**source.config, "quantization_config": QUANTIZATION_CONFIG}
        write_json(stage / "config.json", config)
    return report


def _dense_headers(model: str, source: Checkpoint) -> dict[str, Header]:
    advice = "start from its BF16, fp16 or fp32 original"
    if declared_quantization(source.config):
        raise InputError(f"{model} is already quantized (it has a quantization_config); {advice}")
    if source.config.get("model_type") in _TRANSPOSED_MODELS:
        raise InputError(f"{model} stores its matrices transposed, which fp8_int4 cannot hold")
    headers = source.headers()
    for name, header in headers.items():
        if is_compressed(name, header) or name.endswith((".qweight", ".weight_packed", ".SCB")):
            raise InputError(f"{model} is already quantized ({name} is {header}); {advice}")
    return headers


def _tied_copy(
    source: Checkpoint, headers: Mapping[str, Header], kinds: Mapping[str, Kind]
) -> str | None:
    """Name the head of a tied model if it only repeats the embedding: vLLM would load both."""
    configs = (source.config, source.config.get("text_config") or {})
    heads = [name for name in headers if name.endswith("lm_head.weight")]
    tables = [name for name, kind in kinds.items() if kind is Kind.FP8_EMBEDDING]
    tied = any(config.get("tie_word_embeddings") for config in configs)
    if tied and len(heads) == len(tables) == 1:
        return heads[0] if torch.equal(source.read(heads[0]), source.read(tables[0])) else None
    return None


def _side_files(folder: Path) -> list[str]:
    """List the tokenizer, processor and other files that travel with the weights."""
    skipped = (*hub.BULK, "config.json", "*.index.json", ".*", "*/.*", "*__pycache__/*")
    names = []
    for path in sorted(folder.rglob("*")):
        name = path.relative_to(folder).as_posix()
        # Sentence Transformers keeps small layers of its own in numbered folders.
        if path.is_file() and (
            fnmatch(name, "[0-9]_*/*") or not any(fnmatch(name, pattern) for pattern in skipped)
        ):
            names.append(name)
    return names


def _convert(
    name: str, tensor: torch.Tensor, kind: Kind | None, report: Report
) -> dict[str, torch.Tensor]:
    check_values(name, tensor)
    if kind is None:
        return {name: tensor.clone()}
    weight, scale, error = _compress(tensor, kind)
    report.errors.setdefault(kind, {})[name] = error
    if kind is not Kind.INT4:
        weight = weight.view(torch.float8_e4m3fn)
    return {name: weight, f"{name}_scale": scale[0, 0].clone() if kind is Kind.FP8 else scale}


def _compress(matrix: torch.Tensor, kind: Kind) -> tuple[torch.Tensor, torch.Tensor, float]:
    rows, columns = matrix.shape
    int4 = kind is Kind.INT4
    weight = torch.empty(rows, columns // 2 if int4 else columns, dtype=torch.uint8)
    scale = torch.empty(rows, columns // GROUP_SIZE if int4 else 1, dtype=torch.bfloat16)
    if not int4:
        largest = torch.maximum(matrix.amax(1, keepdim=True), -matrix.amin(1, keepdim=True))
        scale[:] = fp8_scale(largest.max() if kind is Kind.FP8 else largest)
    lost = whole = 0.0
    step = max(_BLOCK // columns, 1)
    for start in range(0, rows, step):
        at = slice(start, start + step)
        block = matrix[at].float()
        if int4:
            weight[at], scale[at] = to_int4(block)
        else:
            weight[at] = to_fp8(block, scale[at])
        decoded = (decode_int4 if int4 else decode_fp8)(weight[at], scale[at])
        lost += float((decoded - block).square_().sum())
        whole += float(block.square().sum())
    return weight, scale, math.sqrt(lost / whole) if whole else 0.0
