"""A drafter's cheaper head: some rows of an output layer, in int4 with the best ones rescored."""

import torch
from torch import nn
from torch.nn import functional

from vllm_ext_ascend import kernels
from vllm_ext_ascend.draft.rows import Share, look_up
from vllm_ext_ascend.kernels.base import HALVES, Matmul
from vllm_ext_ascend.quantizer.rounding import round_matrix
from vllm_ext_ascend.weights.scheme import GROUPS, Scheme
from vllm_ext_ascend.weights.weight import QuantizedWeight

CANDIDATES = 32
_ROW_MULTIPLE = 128  # Machete needs it, and Ascend's fast int4 kernel needs 64.
_ROWS_AT_ONCE = 1024


def scheme_for(width: int) -> Scheme:
    """Every device's fast kernel takes groups of 128 and 64, and Ascend's needs at least two."""
    fitting = [group for group in GROUPS if width % group == 0]
    return Scheme(4, max((group for group in fitting if group < width), default=fitting[0]))


class Int4Rows(nn.Module):
    """Scores a share's rows roughly."""

    def __init__(self, share: Share) -> None:
        super().__init__()
        self.scheme = scheme_for(share.width)
        rows = torch.arange(share.count + -share.count % _ROW_MULTIPLE, device=share.device)
        blocks = rows.clamp(max=share.count - 1).split(_ROWS_AT_ONCE)
        scale_dtype = share.dtype if share.dtype in HALVES else torch.bfloat16
        parts = [round_matrix(share.read(block), self.scheme, scale_dtype) for block in blocks]
        codes, scales = torch.cat([p.codes for p in parts]), torch.cat([p.scales for p in parts])
        weight = QuantizedWeight(self.scheme, codes, scales)
        self.kernel = kernels.select(Matmul.of(weight, share.dtype), share.device)
        for index, operand in enumerate(self.kernel.prepare(weight)):
            self.register_buffer(f"operand{index}", operand, persistent=False)

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        return kernels.matmul(self.kernel, hidden, list(self.buffers()), None)


class DraftHead(nn.Module):
    """Gives what the output layer would on this rank, so vLLM gathers and samples as usual.

    Tokens outside the draft vocabulary get minus infinity. Shapes depend only on the batch's size,
    and no value is read on the host.
    """

    def __init__(self, share: Share, int4: bool) -> None:
        super().__init__()
        self.share = share
        self.int4 = Int4Rows(share) if int4 else None
        if not int4:
            share.copy_rows()

    def forward(self, hidden: torch.Tensor, biased: bool = False) -> torch.Tensor:
        flat = hidden.flatten(0, -2).to(self.share.dtype)
        bias = self.share.bias if biased else None
        scores = self._two_stages(flat, bias) if self.int4 else self._one_stage(flat, bias)
        return self._widen(scores).unflatten(0, hidden.shape[:-1])

    def _one_stage(self, hidden: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        assert self.share.rows is not None
        if hidden.is_cpu and len(hidden) == 1 and bias is None:
            # In BF16 on AVX-512, `linear` reads the rows at 60% of this speed.
            return torch.mv(self.share.rows, hidden[0])[None]
        return functional.linear(hidden, self.share.rows, bias)

    def _two_stages(self, hidden: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        """The other rows keep their rough scores, which sampled drafts are better off with."""
        assert self.int4 is not None
        scores = self.int4(hidden).contiguous()
        rough = scores[:, : self.share.count]
        if bias is not None:
            rough += bias
        best = rough.topk(min(CANDIDATES, self.share.count), sorted=False).indices
        exact = torch.bmm(self.share.read(best), hidden.unsqueeze(-1)).squeeze(-1)
        _put(scores, best, exact if bias is None else exact + look_up(bias, best))
        return rough

    def _widen(self, scores: torch.Tensor) -> torch.Tensor:
        share = self.share
        if share.columns is None:
            padding = share.shard_size - share.count
            return functional.pad(scores, (0, padding), value=-torch.inf) if padding else scores
        if share.group is not None:
            scores = share.group.all_gather(scores.contiguous(), dim=-1)
        wide = scores.new_full((len(scores), share.shard_size), -torch.inf)
        _put(wide, share.columns, scores[:, share.span])
        return wide


def _put(matrix: torch.Tensor, columns: torch.Tensor, values: torch.Tensor) -> None:
    """Along any dimension but the first, Ascend A2 and A3 would transpose the matrix twice."""
    starts = torch.arange(0, matrix.numel(), matrix.shape[1], device=matrix.device)
    matrix.view(-1).index_copy_(0, (starts[:, None] + columns).flatten(), values.flatten())
