"""Serve a rotated weight on a kernel that knows no rotation, with a plain matmul first."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar

import torch

from vllm_ext_ascend.kernels.base import Kernel, Matmul, Operands
from vllm_ext_ascend.weights.rotation import rotation_matrix
from vllm_ext_ascend.weights.scheme import Scheme
from vllm_ext_ascend.weights.weight import QuantizedWeight

_MATRICES: dict[tuple[object, ...], torch.Tensor] = {}


def shared_rotation(scheme: Scheme, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Return the one matrix for all layers of this block, having written it anew.

    Call it as each weight is prepared: level-2 sleep discards the matrix with the weights.
    """
    kind = scheme.rotation or 1, scheme.signs
    fresh = rotation_matrix(*kind).to(dtype).to(device)
    with torch.inference_mode():
        return _MATRICES.setdefault((*kind, dtype, device), fresh).copy_(fresh)


def times_blocks(x: torch.Tensor, matrix: torch.Tensor) -> torch.Tensor:
    return (x.reshape(-1, len(matrix)) @ matrix).view(x.shape)


class Rotating(Kernel):
    kind: ClassVar[type[Kernel]]
    rotates = True

    def __init__(self, matmul: Matmul, device: torch.device) -> None:
        super().__init__(matmul, device)
        self.inner: Any = self.kind(_unrotated(matmul), device)

    @classmethod
    def refusal(cls, matmul: Matmul, *, experts: bool = False) -> str | None:
        return cls.kind.refusal(_unrotated(matmul), experts=experts)

    def prepare(self, weight: QuantizedWeight) -> Operands:
        self._matrix = shared_rotation(self.matmul.scheme, self.matmul.dtype, self.device)
        return self.inner.prepare(weight.under(weight.scheme.unrotated))

    def prepare_experts(self, stacked: QuantizedWeight) -> Operands:
        self._matrix = shared_rotation(self.matmul.scheme, self.matmul.dtype, self.device)
        return self.inner.prepare_experts(stacked.under(stacked.scheme.unrotated))

    def apply(self, x: torch.Tensor, operands: Operands, bias: torch.Tensor | None) -> torch.Tensor:
        return self.inner.apply(times_blocks(x, self._matrix), operands, bias)

    def apply_experts(self, x: torch.Tensor, ids: torch.Tensor, stacked: Operands) -> torch.Tensor:
        return self.inner.apply_experts(times_blocks(x, self._matrix), ids, stacked)

    def apply_sorted(self, x: torch.Tensor, *arguments: Any, **options: Any) -> torch.Tensor:
        """For Ascend's grouped kernels."""
        return self.inner.apply_sorted(times_blocks(x, self._matrix), *arguments, **options)

    def token_counts(self) -> Sequence[int]:
        return self.inner.token_counts()

    def rounds_inputs(self, tokens: int) -> bool:
        return self.inner.rounds_inputs(tokens)

    @property
    def label(self) -> str:
        return f"matmul + {self.inner.label}"

    def variant(self, tokens: int) -> str:
        return f"matmul + {self.inner.variant(tokens)}"


def fitted(kind: type[Kernel], matmul: Matmul) -> type[Kernel]:
    """Return `kind`, behind a rotation if the matmul needs one that it lacks."""
    return _rotating(kind) if matmul.scheme.rotation and not kind.rotates else kind


@functools.cache
def _rotating(kind: type[Kernel]) -> type[Kernel]:
    traits = {"name": f"matmul + {kind.name}", "repacks": kind.repacks, "slack": kind.slack}
    return type(f"Rotating{kind.__name__}", (Rotating,), {"kind": kind, **traits})


def _unrotated(matmul: Matmul) -> Matmul:
    return replace(matmul, scheme=matmul.scheme.unrotated)
