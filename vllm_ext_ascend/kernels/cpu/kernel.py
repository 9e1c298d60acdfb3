"""The kernel for every scheme, on weights in strips or as they are stored."""

from collections.abc import Sequence

import torch

from vllm_ext_ascend.kernels.base import (
    FLOATS,
    Kernel,
    Limits,
    Matmul,
    Operands,
)
from vllm_ext_ascend.kernels.cpu import torch_operator, tuning
from vllm_ext_ascend.kernels.cpu.library import Library, NativeMatmul, Variant, load
from vllm_ext_ascend.weights.scheme import BITS, GROUPS, ROTATIONS
from vllm_ext_ascend.weights.weight import QuantizedWeight


class CpuRowsKernel(Kernel):
    """For tensors that must stay as they are stored, such as a table that lookups read too."""

    name = "cpu by rows"
    rotates = True

    def __init__(
        self, matmul: Matmul, device: torch.device, library: Library | None = None
    ) -> None:
        super().__init__(matmul, device)
        self._native = NativeMatmul(library or load(), matmul, self.repacks)
        self.choice = tuning.choose(self._native.library, matmul, self.repacks)

    @classmethod
    def limits(cls, matmul: Matmul, experts: bool) -> Limits:
        scheme, columns = matmul.scheme, matmul.columns
        yield scheme.bits not in BITS or (scheme.floating and scheme.zero_points), str(scheme)
        yield matmul.scale_dtype not in FLOATS, f"{matmul.scale_dtype} scales"
        yield columns < 1, "empty rows"
        for width, widths in ((scheme.group, GROUPS), (scheme.rotation, ROTATIONS)):
            yield width and (width not in widths or columns % width), f"blocks of {width} here"

    def prepare(self, weight: QuantizedWeight) -> Operands:
        return [tensor.contiguous() for tensor in super().prepare(weight)]

    def prepare_experts(self, stacked: QuantizedWeight) -> Operands:
        return self.prepare(stacked)

    def apply(self, x: torch.Tensor, operands: Operands, bias: torch.Tensor | None) -> torch.Tensor:
        return self._native.multiply(x, operands, bias, self._variant(x.shape[0]))

    def apply_experts(self, x: torch.Tensor, ids: torch.Tensor, stacked: Operands) -> torch.Tensor:
        stacked = [tensor.contiguous() for tensor in stacked]
        ids = ids.long().contiguous()
        return self._native.multiply_experts(x.contiguous(), ids, stacked, self.choice.native)

    def token_counts(self) -> Sequence[int]:
        best = self.choice.best
        return sorted(best.index(variant, 1) for variant in set(best))

    def rounds_inputs(self, tokens: int) -> bool:
        # An expert may get any smaller count.
        return any(Variant(v).rounds_inputs for v in set(self.choice.native[: tokens + 1]))

    def variant(self, tokens: int) -> str:
        return str(Variant(self._variant(tokens)))

    def _variant(self, tokens: int) -> int:
        best = self.choice.best
        return best[tokens if tokens < len(best) else -1]


class CpuKernel(CpuRowsKernel):
    """It lays a weight out in strips, which take the place of the stored tensors."""

    name = "cpu"
    repacks = True

    def __init__(
        self, matmul: Matmul, device: torch.device, library: Library | None = None
    ) -> None:
        super().__init__(matmul, device, library)
        # A cached graph may call the operator even if this start has timed another choice.
        self._number = torch_operator.register(self.key, self._native, self.choice.native)
        self.has_operator = self._number is not None and Variant.EXPANDED not in self.choice.best

    def call_operator(
        self, x: torch.Tensor, operands: Operands, bias: torch.Tensor | None
    ) -> torch.Tensor:
        assert self._number is not None
        return torch_operator.call(self._number, x, operands, bias)

    def prepare(self, weight: QuantizedWeight) -> Operands:
        return self._native.lay_out(super().prepare(weight))
