"""The CUDA routes. Tiles follow from shapes alone: nothing is tuned, so graphs can capture it."""

import functools
from typing import NamedTuple

import torch
import triton
from torch.nn import functional

from vllm_ext_ascend.ops import cuda_kernels
from vllm_ext_ascend.ops.formats import Form
from vllm_ext_ascend.ops.routes import FLOATS, MANY, SCRATCH_WEIGHTS, Route


class Tile(NamedTuple):
    tokens: int
    rows: int
    width: int
    stages: int
    split: bool


# Estimates, each small enough for the 99 KiB of shared memory of sm_86 and sm_89.
_TILES = {
    "split": (range(1, 17), Tile(16, 64, 128, stages=4, split=True)),
    "split wide": (range(17, 65), Tile(64, 64, 128, stages=3, split=True)),
    "tiled": (range(65, 1024), Tile(128, 64, 64, stages=4, split=False)),
}
_BLOCKS_PER_PROCESSOR = 3
_MOST_PARTS = 16
_EXPAND_ROWS, _EXPAND_WIDTH = 8, 512
_ADD_WIDTH = 512


def routes(device: torch.device) -> list[Route]:
    gpu = torch.cuda.get_device_properties(device)
    if gpu.major < 8:
        raise RuntimeError(f"they need sm_80 or later, and {gpu.name} is sm_{gpu.major}{gpu.minor}")
    return routes_of(gpu.multi_processor_count)


def routes_of(processors: int) -> list[Route]:
    found = [Route(Form.TABLE, "gather", _gather, dtypes=FLOATS)]
    for form in (Form.INT4, Form.FP8):
        int4 = form is Form.INT4
        for name, (tokens, tile) in _TILES.items():
            run = functools.partial(_fused, int4, tile, processors)
            found.append(Route(form, name, run, tokens))
        run = functools.partial(_expanded, int4)
        found.append(
            Route(form, "expanded", run, range(1, MANY), FLOATS, most_weights=SCRATCH_WEIGHTS)
        )
    return found


def _fused(
    int4: bool,
    tile: Tile,
    processors: int,
    x: torch.Tensor,
    weight: torch.Tensor,
    scale: torch.Tensor,
    bias: torch.Tensor | None,
) -> torch.Tensor:
    """With few tokens there are too few tiles to fill the GPU, so each tile's sum is split."""
    (tokens, columns), rows = x.shape, len(weight)
    tiles = triton.cdiv(tokens, tile.tokens) * triton.cdiv(rows, tile.rows)
    wanted = min(_BLOCKS_PER_PROCESSOR * processors // tiles, _MOST_PARTS) if tile.split else 1
    span = tile.width * max(triton.cdiv(columns, tile.width * max(wanted, 1)), 2)
    count = triton.cdiv(columns, span)
    out = x.new_empty((tokens, rows))
    parts = x.new_empty((count, tokens, rows), dtype=torch.float32) if count > 1 else out
    with torch.cuda.device_of(x):
        cuda_kernels.product[tiles, count](
            *(x, weight, scale, bias, parts, tokens, rows),
            *(columns, int4, tile.tokens, tile.rows, tile.width, span),
            num_stages=tile.stages,
        )
        if count > 1:
            grid = (triton.cdiv(out.numel(), _ADD_WIDTH),)
            cuda_kernels.add_parts[grid](parts, out, out.numel(), count, _ADD_WIDTH)
    return out


def _expanded(
    int4: bool,
    x: torch.Tensor,
    weight: torch.Tensor,
    scale: torch.Tensor,
    bias: torch.Tensor | None,
) -> torch.Tensor:
    dense = x.new_empty((len(weight), x.shape[1]))
    return functional.linear(x, _expand(None, weight, scale, int4, dense), bias)


def _gather(
    ids: torch.Tensor, weight: torch.Tensor, scale: torch.Tensor, dtype: torch.dtype
) -> torch.Tensor:
    out = weight.new_empty((*ids.shape, weight.shape[1]), dtype=dtype)
    return _expand(ids, weight, scale, False, out)


def _expand(
    ids: torch.Tensor | None,
    weight: torch.Tensor,
    scale: torch.Tensor,
    int4: bool,
    out: torch.Tensor,
) -> torch.Tensor:
    columns = out.shape[-1]
    count = out.numel() // columns
    grid = triton.cdiv(count, _EXPAND_ROWS), triton.cdiv(columns, _EXPAND_WIDTH)
    with torch.cuda.device_of(out):
        cuda_kernels.expand[grid](
            ids, weight, scale, out, count, len(weight), columns, int4, _EXPAND_ROWS, _EXPAND_WIDTH
        )
    return out
