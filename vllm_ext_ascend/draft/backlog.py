"""A worker's side of a pause: keep what the drafter skips, and pack it into passes later."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch

from vllm_ext_ascend.draft.skipped import Span


@dataclass(eq=False)
class Inputs:
    """What a drafter reads at some positions."""

    next_tokens: torch.Tensor  # [tokens]: for each position, the token after it.
    positions: torch.Tensor  # [tokens], or [3, tokens] with M-RoPE.
    hidden_states: torch.Tensor | None = None  # [tokens, width], for MTP and EAGLE.
    tokens: torch.Tensor | None = None  # [tokens], for a draft model.


@dataclass
class Pass:
    """A batch for the drafter alone, shaped like a chunked prefill."""

    inputs: Inputs
    rows: torch.Tensor  # [requests]: each one's row in the step's own batch.
    starts: torch.Tensor  # [requests + 1], on the host: where each one's tokens begin.
    lengths: torch.Tensor  # [requests], on the host: each one's context after this pass.
    _token_rows: torch.Tensor
    _token_positions: torch.Tensor

    @property
    def size(self) -> int:
        return int(self.starts[-1])

    def slots(self, block_table: torch.Tensor, block_size: int) -> torch.Tensor:
        """Return each token's place in the KV cache. `block_table` is the step's own."""
        positions = self._token_positions
        blocks = block_table[self._token_rows, positions // block_size]
        return blocks.long() * block_size + positions % block_size


class Backlog:
    def __init__(self, capacity: int, device: torch.device) -> None:
        self._capacity, self._device = capacity, device
        self._kept: defaultdict[str, list[tuple[Inputs, int]]] = defaultdict(list)

    def keep(self, requests: Sequence[str], inputs: Inputs) -> None:
        """`inputs` has one position of each request, in tensors that nothing overwrites."""
        for row, request in enumerate(requests):
            self._kept[request].append((inputs, row))

    def forget(self, requests: Iterable[str] | None = None) -> None:
        for request in list(self._kept) if requests is None else requests:
            self._kept.pop(request, None)

    def passes(self, spans: Sequence[Span], requests: Sequence[str]) -> Iterator[Pass]:
        """`requests` are the step's, in its order. A span whose inputs were lost is left out."""
        rows = {request: row for row, request in enumerate(requests)}
        ends = {span.request: span.end for span in spans}
        whole = (s for s in spans if s.tokens or len(self._kept[s.request]) >= s.end - s.start)
        for pieces in _packed(whole, self._capacity):
            pieces.sort(
                key=lambda piece: piece.end - piece.start
            )  # Backends want short ones first.
            counts = [piece.end - piece.start for piece in pieces]
            positions = self._put([n for piece in pieces for n in range(piece.start, piece.end)])
            if pieces[0].tokens:
                tokens = self._put([token for piece in pieces for token in piece.tokens[:-1]])
                following = self._put([token for piece in pieces for token in piece.tokens[1:]])
                inputs = Inputs(following.int(), positions, tokens=tokens.int())
            else:
                inputs = self._gather(pieces, ends)
            yield Pass(
                inputs,
                self._put([rows[piece.request] for piece in pieces]),
                torch.tensor([0, *itertools.accumulate(counts)], dtype=torch.int32),
                torch.tensor([piece.end for piece in pieces], dtype=torch.int32),
                self._put([rows[p.request] for p in pieces for _ in range(p.start, p.end)]),
                positions,
            )
        self.forget(ends)

    def _gather(self, pieces: Sequence[Span], ends: dict[str, int]) -> Inputs:
        wanted = [
            self._kept[piece.request][position - ends[piece.request]]
            for piece in pieces
            for position in range(piece.start, piece.end)
        ]
        steps = list(dict.fromkeys(step for step, _ in wanted))
        sizes = itertools.accumulate((len(step.next_tokens) for step in steps), initial=0)
        offsets = dict(zip(steps, sizes, strict=False))
        index = self._put([offsets[step] + row for step, row in wanted])

        def column(name: str, dim: int = 0) -> torch.Tensor:
            return torch.cat([getattr(step, name) for step in steps], dim).index_select(dim, index)

        return Inputs(column("next_tokens"), column("positions", -1), column("hidden_states"))

    def _put(self, values: list[int]) -> torch.Tensor:
        return to_device(torch.tensor(values), self._device)


def to_device(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Copy it without waiting for the device."""
    return (
        tensor.clone()
        if device.type == "cpu"
        else tensor.pin_memory().to(device, non_blocking=True)
    )


def _packed(spans: Iterable[Span], capacity: int) -> Iterator[list[Span]]:
    """Cut spans into passes, in order, since one may share its first blocks with an earlier one.

    Each piece is allowed one more token, which vLLM appends for a draft model.
    """
    pieces: list[Span] = []
    room = capacity
    for request, start, end, tokens in spans:
        first = start
        while first < end:
            if room < 2:
                yield pieces
                pieces, room = [], capacity
            last = min(end, first + room - 1)
            pieces.append(Span(request, first, last, tokens[first - start : last + 1 - start]))
            room -= last - first + 1
            first = last
    if pieces:
        yield pieces
