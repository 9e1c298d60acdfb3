"""FP8, symmetric int8 and symmetric int4 in Triton, for when vLLM has no kernel or is absent.

Tiles follow from shapes alone: nothing is autotuned, so graphs can capture it.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
from torch.nn import functional

from vllm_ext_ascend.kernels.base import HALVES, Limits, Matmul, Operands
from vllm_ext_ascend.kernels.blocks import EXPANDED_WEIGHTS, BlockedKernel
from vllm_ext_ascend.kernels.cuda import triton_code
from vllm_ext_ascend.weights.scheme import FP8, GROUPS, INT8, Scheme


class Tile(NamedTuple):
    """How up to `most` tokens are multiplied. `blocks` is how many to give each processor."""

    most: int
    tokens: int
    rows: int
    width: int
    slices: int
    stages: int
    blocks: int
    early: bool = True


_SCHEMES = {FP8, INT8, *(Scheme(4, group) for group in GROUPS)}
# Each is about the fastest on an H100 over int4 and FP8 matrices from 2048 x 2048 to 14336 x 4096,
# among those that fit the 99 KiB of shared memory of sm_86 and sm_89.
_TILES = (
    Tile(8, tokens=8, rows=16, width=256, slices=4, stages=5, blocks=1),
    Tile(16, tokens=16, rows=16, width=256, slices=4, stages=4, blocks=1),
    Tile(32, tokens=32, rows=64, width=128, slices=1, stages=3, blocks=3, early=False),
    Tile(64, tokens=64, rows=64, width=128, slices=1, stages=4, blocks=1),
    Tile(128, tokens=64, rows=64, width=128, slices=1, stages=3, blocks=3, early=False),
)
_PARTS = 8, 4, 2
_EXPAND_ROWS, _EXPAND_WIDTH = 8, 512
_ADD_WIDTH = 512


def processors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count


def launches_early(device: torch.device) -> bool:
    """Whether the GPU has programmatic dependent launch."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (9, 0)


class Triton(BlockedKernel):
    """Up to 128 tokens, one kernel decodes and multiplies. More are left to cuBLAS."""

    name = "triton"
    most_weights = EXPANDED_WEIGHTS

    def __init__(self, matmul: Matmul, device: torch.device) -> None:
        super().__init__(matmul, device)
        self._group = matmul.scheme.group or 0
        self._tiles = _TILES if matmul.dtype in HALVES else ()
        self._processors = processors(device)
        self._early = launches_early(device)

    @classmethod
    def limits(cls, matmul: Matmul, experts: bool) -> Limits:
        yield matmul.scheme.weights not in _SCHEMES, str(matmul.scheme)

    def apply_block(
        self, x: torch.Tensor, operands: Operands, bias: torch.Tensor | None
    ) -> torch.Tensor:
        codes, scales = operands
        with torch.cuda.device_of(x):
            if tile := self._tile(len(x)):
                return self._fused(tile, x, codes, scales, bias)
            rows, columns = len(codes), x.shape[1]
            dense = x.new_empty((rows, columns))
            grid = triton.cdiv(rows, _EXPAND_ROWS), triton.cdiv(columns, _EXPAND_WIDTH)
            triton_code.expand[grid](
                codes, scales, dense, rows, columns, self._group, _EXPAND_ROWS, _EXPAND_WIDTH
            )
        return functional.linear(x, dense, bias)

    def _tile(self, tokens: int) -> Tile | None:
        return next((tile for tile in self._tiles if tokens <= tile.most), None)

    def _fused(
        self,
        tile: Tile,
        x: torch.Tensor,
        codes: torch.Tensor,
        scales: torch.Tensor,
        bias: torch.Tensor | None,
    ) -> torch.Tensor:
        """Where the tiles are too few to fill the GPU, each tile's sum is split into parts."""
        (tokens, columns), rows = x.shape, len(codes)
        tiles = triton.cdiv(rows, tile.rows) * triton.cdiv(tokens, tile.tokens)
        wanted = next((n for n in _PARTS if n * tiles <= tile.blocks * self._processors), 1)
        span = tile.width * max(triton.cdiv(columns, tile.width * wanted), 2)
        count = triton.cdiv(columns, span)
        out = x.new_empty((tokens, rows))
        parts = x.new_empty((count, tokens, rows), dtype=torch.float32) if count > 1 else out
        early = dict.fromkeys(("EARLY", "launch_pdl"), self._early and tile.early)
        triton_code.matmul[tiles, count](
            *(x, codes, scales, bias, parts, tokens, rows),
            *(columns, self._group, tile.tokens, tile.rows, tile.width, tile.slices, span),
            num_stages=tile.stages,
            **early,
        )
        if count > 1:
            grid = (triton.cdiv(out.numel(), _ADD_WIDTH),)
            triton_code.add_parts[grid](parts, out, out.numel(), count, _ADD_WIDTH, **early)
        return out

    def token_counts(self) -> Sequence[int]:
        return 3, *(tile.most + 1 for tile in self._tiles)

    def variant(self, tokens: int) -> str:
        return f"{self.name} {'fused' if self._tile(tokens) else 'expanded'}"
