"""A route is one way to compute one form, and the cases that it suits."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch

from vllm_ext_ascend.ops.formats import Form
from vllm_ext_ascend.ops.reference import ReferenceBackend

HALVES = (torch.bfloat16, torch.float16)
FLOATS = (*HALVES, torch.float32)
MANY = 2**62
# The most weights that a route expands at a time. An output layer has several times as many.
SCRATCH_WEIGHTS = 2**26
_ROW_ALIGNMENT = 64


@dataclass(frozen=True, eq=False)
class Route:
    """`run` takes `(x, weight, scale, bias)`, or `(ids, weight, scale, dtype)` for a table.

    Its operands are laid out as `formats` says. `x` is a contiguous matrix with at least one row,
    and `bias` has its dtype.
    """

    form: Form
    name: str
    run: Callable[..., torch.Tensor]
    tokens: range = range(1, MANY)
    dtypes: tuple[torch.dtype, ...] = HALVES
    fits: Callable[[int, int], bool] = lambda rows, columns: True
    most_rows: int = MANY
    most_weights: int = MANY

    def __str__(self) -> str:
        return f"{self.form.value} {self.name}"

    def multiply(
        self, x: torch.Tensor, weight: torch.Tensor, scale: torch.Tensor, bias: torch.Tensor | None
    ) -> torch.Tensor:
        """Run on the whole matrix, or on blocks of its rows if it is too large."""
        most = min(self.most_rows, self.most_weights // x.shape[1])
        if weight.shape[0] <= most:
            return self.run(x, weight, scale, bias)
        step = max(most // _ROW_ALIGNMENT, 1) * _ROW_ALIGNMENT
        blocks = [slice(start, start + step) for start in range(0, weight.shape[0], step)]
        parts = [
            self.run(x, weight[b], scale[b], None if bias is None else bias[b]) for b in blocks
        ]
        return torch.cat(parts, dim=1)


def _portable(form: Form) -> Route:
    run: Callable[..., torch.Tensor] = ReferenceBackend().embedding
    if form is not Form.TABLE:
        run = functools.partial(ReferenceBackend().linear, int4=form is Form.INT4)
    # The reference holds several float32 copies of what it expands.
    return Route(form, "portable", run, dtypes=FLOATS, most_weights=SCRATCH_WEIGHTS // 4)


PORTABLE = {form: _portable(form) for form in Form}
