"""Try a kernel on its device against the host: at its real shape, on each of its paths."""

import math
import traceback
from collections.abc import Iterator
from typing import NamedTuple

import torch

from vllm_ext_ascend.kernels.base import Kernel
from vllm_ext_ascend.kernels.samples import PERIOD, sample_rows
from vllm_ext_ascend.weights.scheme import Inputs
from vllm_ext_ascend.weights.weight import QuantizedWeight

_INT8_INPUT_ERROR = 0.1
_COMPARED_TOKENS = 6
_EXPERTS, _PICKS = 3, 2


class Outcome(NamedTuple):
    """`error` is the largest one of any output, relative to the size of that output's terms."""

    error: float | None
    problem: str | None


def check(kernel: Kernel, experts: bool = False) -> Outcome:
    worst = 0.0
    try:
        with torch.no_grad(), torch.device("cpu"):
            trial = _Trial(kernel)
            for tokens, error in trial.expert_errors() if experts else trial.errors():
                # Rounding the weights and the result to the dtype, and summing in float32.
                limit = 2 * torch.finfo(kernel.matmul.dtype).eps + 1e-5 + kernel.slack
                # An expert's own number of tokens depends on the routing.
                may_round = experts and kernel.matmul.scheme.inputs is not Inputs.FLOAT
                limit += _INT8_INPUT_ERROR * (may_round or kernel.rounds_inputs(tokens))
                if not math.isfinite(error):
                    return Outcome(None, f"its result is not finite at {tokens} tokens")
                if error > limit:
                    excess = f"{error:.2g} at {tokens} tokens, and rounding explains {limit:.2g}"
                    return Outcome(error, f"its error is {excess}")
                worst = max(worst, error)
    except OverflowError as cause:
        return Outcome(None, str(cause))
    except Exception as cause:  # Compilers and vendor libraries raise all kinds.
        return Outcome(None, describe(cause))
    return Outcome(worst, None)


def describe(error: Exception) -> str:
    """A bare assertion has no message, so its line stands for one."""
    lines = [f"`{f.line}` in {f.name}" for f in traceback.extract_tb(error.__traceback__)[-1:]]
    return f"{type(error).__name__}: {' '.join(str(error).split() or lines)}"


class _Trial:
    """The weight repeats a few rows, so the host multiplies only those."""

    def __init__(self, kernel: Kernel) -> None:
        self._kernel, self._matmul = kernel, kernel.matmul
        # Its own generator, so that a seeded program gives the same results as with no check.
        self._generator = torch.Generator().manual_seed(0)
        self._sample = sample_rows(kernel.matmul, self._generator)
        self._dense = self._sample.dequantize().double()
        self._rows = torch.arange(kernel.matmul.rows) % PERIOD

    def errors(self) -> Iterator[tuple[int, float]]:
        kernel, device = self._kernel, self._kernel.device
        # Between two other layers' weights: a kernel must not keep what it prepares.
        shifts = (1, 0, 2) if kernel.repacks else (0,)
        prepared = {by: kernel.prepare(self._weight((self._rows + by) % PERIOD)) for by in shifts}
        operands = prepared[0]
        offsets = (self._normal(PERIOD) * self._dense.norm(dim=1)).to(self._matmul.dtype)
        for tokens in kernel.token_counts():
            x = self._normal(tokens, self._matmul.columns)
            some = torch.linspace(0, tokens - 1, min(tokens, _COMPARED_TOKENS), dtype=torch.float32)
            some = some.long()
            # In a token that is not compared. Times a code it passes float16, but not once scaled.
            if large := x.dtype == torch.float16 and tokens > 2 * _COMPARED_TOKENS:
                x[1, 0] = 256 if self._matmul.scheme.fp8 else 1024
            for bias in (None, offsets):
                on_device = None if bias is None else bias[self._rows].to(device)
                result = kernel.apply(x.to(device), operands, on_device)
                if (result.dtype, result.shape) != (x.dtype, (tokens, len(self._rows))):
                    raise TypeError(f"it returned {result.dtype} {tuple(result.shape)}")
                result = result.cpu()
                yield tokens, self._error(result[some], x[some], self._rows, bias)
                if large and bias is None and not result[1].isfinite().all():
                    raise OverflowError(
                        f"it overflows float16 on a large input, at {tokens} tokens"
                    )

    def expert_errors(self) -> Iterator[tuple[int, float]]:
        kernel, device = self._kernel, self._kernel.device
        rows = (self._rows + torch.arange(_EXPERTS)[:, None]) % PERIOD
        operands = kernel.prepare_experts(self._weight(rows))
        for tokens in kernel.token_counts():
            x = self._normal(tokens, self._matmul.columns)
            ids = (torch.arange(tokens)[:, None] + torch.arange(_PICKS)) % _EXPERTS
            result = kernel.apply_experts(x.to(device), ids.to(device), operands).cpu()
            for token, pick in ((0, 0), (0, 1), (tokens // 2, 0), (tokens - 1, 1)):
                error = self._error(result[token, pick], x[[token]], rows[ids[token, pick]], None)
                yield tokens, error

    def _weight(self, rows: torch.Tensor) -> QuantizedWeight:
        return self._sample[rows].to(self._kernel.device)

    def _normal(self, *shape: int) -> torch.Tensor:
        values = torch.randn(shape, generator=self._generator, dtype=torch.float32)
        return values.to(self._matmul.dtype)

    def _error(
        self, result: torch.Tensor, x: torch.Tensor, rows: torch.Tensor, bias: torch.Tensor | None
    ) -> float:
        offset = torch.zeros(PERIOD, dtype=torch.float64) if bias is None else bias.double()
        expected = x.double() @ self._dense.T + offset
        terms = (x.double().square() @ self._dense.square().T).sqrt() + offset.abs()
        size = (terms + expected.abs()).clamp(min=torch.finfo(x.dtype).tiny)
        return float(((result.double() - expected[:, rows]).abs() / size[:, rows]).max())
