"""Round columns in turn, and let later ones make up for the error (GPTQ, Frantar et al., 2022).

With inputs X and H = XᵀX = RRᵀ, where R is upper triangular, an error E in the weights costs
|ER|². Column j of ER holds only columns up to j of E, so each can be rounded to cancel the earlier.

Where the original model's inputs X₀ are known, W first moves towards W + W(X₀ - X)ᵀXH⁻¹, whose
outputs are nearest to the original's. That makes up for some of the earlier layers' errors.
"""

from collections.abc import Sequence

import torch

from vllm_ext_ascend.quantizer.plan import Target
from vllm_ext_ascend.quantizer.rounding import divisors, find_scales, nearest, pack
from vllm_ext_ascend.weights.rotation import counter_rotate, rotate
from vllm_ext_ascend.weights.scheme import Scheme
from vllm_ext_ascend.weights.weight import QuantizedWeight

_DAMPING = 0.05
_SHRINK = 0.5
_AIM = 0.5  # The share of that move which is made.
_COLUMNS = 64  # Rounded between two large matmuls.


class Moments:
    """The sum of the outer products of a layer's inputs. Only its lower triangle is right."""

    def __init__(self, columns: int, device: torch.device) -> None:
        self.hessian = torch.zeros(columns, columns, dtype=torch.float32, device=device)
        self.drift: torch.Tensor | None = None  # (X₀ - X)ᵀX.
        self.tokens = 0

    def add(self, inputs: torch.Tensor, originals: torch.Tensor | None = None) -> "Moments":
        rows = inputs.reshape(-1, len(self.hessian)).float()
        if originals is not None:
            self.drift = torch.zeros_like(self.hessian) if self.drift is None else self.drift
            self.drift.addmm_((originals.reshape(rows.shape).float() - rows).T, rows)
        step = max(rows.shape[1] // 8, 128)
        for start in range(0, rows.shape[1], step):
            end = start + step
            self.hessian[start:end, :end].addmm_(rows[:, start:end].T, rows[:, :end])
        self.tokens += len(rows)
        return self


def round_calibrated(
    batch: Sequence[Sequence[torch.Tensor]], moments: Sequence[Moments], target: Target
) -> list[list[QuantizedWeight]]:
    """Round each entry's matrices, which share that entry's inputs. Entries have equal shapes."""
    scheme = target.scheme
    orders, factors, importances, batch = zip(
        *(
            _factor(each, entry, scheme.rotation)
            for each, entry in zip(moments, batch, strict=True)
        ),
        strict=True,
    )
    scales = [
        [
            find_scales(matrix, scheme, target.dtype, target.one_scale, importance)
            for matrix in entry
        ]
        for entry, importance in zip(batch, importances, strict=True)
    ]
    group = scheme.group or len(orders[0])
    # Each column becomes a row, in the order of rounding. Groups stay as they are stored.
    columns = [torch.cat(list(e)).T[order].float() for e, order in zip(batch, orders, strict=True)]
    steps = [
        torch.cat(s).T.float()[order // group] for s, order in zip(scales, orders, strict=True)
    ]
    values = _feed_back(torch.stack(columns), torch.stack(steps), torch.stack(factors), scheme)
    results = []
    for rounded, order, entry in zip(values, orders, scales, strict=True):
        restored = torch.empty_like(rounded).index_copy_(0, order, rounded)
        parts = restored.T.contiguous().split([len(part) for part in entry])
        pairs = zip(parts, entry, strict=True)
        results.append([QuantizedWeight(scheme, pack(p, scheme).cpu(), s.cpu()) for p, s in pairs])
    return results


def _factor(
    moments: Moments, matrices: Sequence[torch.Tensor], rotation: int | None
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, list[torch.Tensor]]:
    """Return the order of rounding, Rᵀ in that order with a unit diagonal, each column's
    importance, and the matrices to round."""
    device = moments.hessian.device
    # Not every NPU has Cholesky.
    hessian = moments.hessian if device.type == "cuda" else moments.hessian.cpu()
    mean = float(hessian.diagonal().mean()) or 1.0
    # Few tokens show correlations that other text lacks, so the diagonal then counts for more.
    shrink = _SHRINK * len(hessian) / moments.tokens
    diagonal = hessian.diagonal() / mean * (1 + shrink) + _DAMPING
    hessian = hessian.tril().add_(hessian.tril(-1).T).div_(mean)
    hessian.diagonal().copy_(diagonal)
    if rotation:  # Only now, since it is the unrotated diagonal that says much.
        hessian = rotate(rotate(hessian, rotation).T.contiguous(), rotation)
        diagonal = hessian.diagonal().clone()
    rising = diagonal.argsort(stable=True)
    hessian = hessian[rising][:, rising]
    lower = torch.linalg.cholesky(hessian)
    aims = []
    for matrix in (matrix.float() for matrix in matrices):
        aims.append(counter_rotate(matrix, rotation) if rotation else matrix.clone())
        if moments.drift is not None:
            pull = matrix @ moments.drift * (_AIM / mean)
            pull = (rotate(pull, rotation) if rotation else pull).to(lower.device)
            move = torch.cholesky_solve(pull.T[rising], lower)[rising.argsort()]
            aims[-1] += move.T.to(device)
    factor = lower.div_(lower.diagonal().clone()).flip(0, 1).T
    return rising.flip(0).to(device), factor.to(device), diagonal.to(device), aims


def _feed_back(
    weights: torch.Tensor, scales: torch.Tensor, factor: torch.Tensor, scheme: Scheme
) -> torch.Tensor:
    """Return the codes' values for (batch, columns, rows) `weights`, which become the errors."""
    values = torch.empty_like(weights)
    for start in range(0, weights.shape[1], _COLUMNS):
        at = slice(start, start + _COLUMNS)
        wanted = weights[:, at] + factor[:, at, :start] @ weights[:, :start]
        errors, steps, local = weights[:, at], scales[:, at], factor[:, at, at].contiguous()
        safe = divisors(steps)
        for n in range(wanted.shape[1]):
            column = slice(n, n + 1)
            goal = wanted[:, column]
            if n:
                goal = torch.baddbmm(goal, local[:, column, :n], errors[:, :n])
            codes = nearest(goal.div_(safe[:, column]), scheme)
            errors[:, column].addcmul_(codes, steps[:, column], value=-1)
            values[:, start + n] = codes[:, 0]
    return values
