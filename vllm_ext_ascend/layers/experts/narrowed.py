"""Experts of 8 bits that are held in 4. Each is rounded as it arrives, since all may not fit."""

from collections import defaultdict
from typing import Any

import torch

from vllm_ext_ascend.layers.experts.weights import (
    DOWN,
    UP,
    ExpertWeights,
    RoundedExpertWeights,
    local_index,
)
from vllm_ext_ascend.weights.conversion import decoded
from vllm_ext_ascend.weights.layout import Role
from vllm_ext_ascend.weights.scheme import Scheme


def narrowed(weights: ExpertWeights) -> ExpertWeights:
    wide = any(module.scheme.bits == 8 for module in weights.modules.values())
    return NarrowedExpertWeights(weights) if wide and weights.options.int4_experts else weights


class NarrowedExpertWeights(RoundedExpertWeights):
    def __init__(self, source: ExpertWeights) -> None:
        super().__init__(source.name, source.options)
        self._source, self.projections = source, source.projections
        self.modules = dict(source.modules)
        self._arrived: defaultdict[tuple[str, int], dict[str, torch.Tensor]] = defaultdict(dict)

    def create(self, layer: Any, experts: int, hidden: int, inner: int, dtype: torch.dtype) -> None:
        self._source.create(layer, 0, hidden, inner, dtype)  # Only names, for a model's loader.
        super().create(layer, experts, hidden, inner, dtype)

    def load(self, layer: Any, param: Any, tensor: torch.Tensor, shard: str, expert: int) -> bool:
        if local_index(layer, expert) < 0:
            return False
        module = self._source.modules[DOWN if shard == "w2" else UP]
        needed = {leaf for leaf, role in module.leaves.items() if role is not Role.NONE}
        tensor = self._source.layout.convert(module, param.leaf, tensor)
        if param.leaf in needed:
            arrived = self._arrived[shard, expert]
            arrived[param.leaf] = tensor.to(param.device, copy=True)
            if arrived.keys() == needed:
                del self._arrived[shard, expert]
                super().load(layer, param, decoded(module, arrived), shard, expert)
        return True

    def _held(
        self, prefix: str, stored: Scheme | None, rows: int, columns: int, dtype: torch.dtype
    ) -> Scheme:
        return super()._held(prefix, None, rows, columns, dtype)

    def stored(self, prefix: str) -> str:
        return self._source.stored(prefix)
