"""A drafter's cheaper head: a compact head that the ranks share out, in floats or in int4."""

from collections.abc import Sequence

import torch
from torch import nn
from vllm.distributed import get_tp_group

from vllm_ext_ascend import ops
from vllm_ext_ascend.constants import GROUP_SIZE
from vllm_ext_ascend.head.rows import CompactHead
from vllm_ext_ascend.quantizer.rounding import to_int4

_ROWS_AT_ONCE = 128  # The search for scales passes over its input many times, best from cache.


class DraftHead(CompactHead):
    """Each rank holds an equal share of the rows.

    Whole on every rank, a quarter of the vocabulary would cost four ranks as much as their shares
    of the full head.
    """

    def __init__(
        self, token_ids: Sequence[int], vocab_size: int, width: int, dtype: torch.dtype
    ) -> None:
        group = get_tp_group()
        share = -(-len(token_ids) // group.world_size)
        padded = [*token_ids, *[token_ids[-1]] * (share * group.world_size - len(token_ids))]
        start = share * group.rank_in_group
        super().__init__(padded[start : start + share], vocab_size, width, dtype)
        self.token_ids = torch.tensor(padded)

    def forward(self, hidden: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
        if hidden.is_cpu and hidden.shape[:-1] == (1,) and dtype is None:
            # In BF16 on AVX-512, `linear` reads the rows at 60% of this speed.
            return torch.mv(self.weight.to(hidden.dtype), hidden[0])[None]
        return super().forward(hidden, dtype)

    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        """Return vocabulary-wide logits, as vLLM's samplers need them."""
        return self.scatter(self._gathered(hidden))

    def top_tokens(self, hidden: torch.Tensor) -> torch.Tensor:
        return self.token_ids[self._gathered(hidden).argmax(-1)]

    def _gathered(self, hidden: torch.Tensor) -> torch.Tensor:
        return get_tp_group().all_gather(self(hidden))


class Int4DraftHead(DraftHead):
    """Rounds its rows as they load."""

    def __init__(
        self, token_ids: Sequence[int], vocab_size: int, width: int, dtype: torch.dtype
    ) -> None:
        super().__init__(token_ids, vocab_size, width, dtype)
        rows = len(self.weight)
        self.weight.data = torch.zeros(rows, width // 2, dtype=torch.uint8)
        self.scale: torch.Tensor
        self.register_buffer("scale", torch.empty(rows, width // GROUP_SIZE, dtype=torch.bfloat16))
        ops.backend_for(self.weight.device).check(dtype)

    def forward(self, hidden: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
        return ops.linear(hidden.to(dtype or hidden.dtype), self.weight, self.scale, int4=True)

    def _store(self, param: nn.Parameter, rows: torch.Tensor) -> None:
        codes, scales = zip(*map(to_int4, rows.split(_ROWS_AT_ONCE)), strict=True)
        param.data.copy_(torch.cat(codes))
        self.scale.copy_(torch.cat(scales))
