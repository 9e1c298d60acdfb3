"""W8A8: inputs are rounded to int8, one scale a token, and both sides stay integers."""

from collections.abc import Sequence
from typing import ClassVar

import torch

from vllm_ext_ascend.kernels.ascend import int8_experts
from vllm_ext_ascend.kernels.ascend.grouped import Grouped
from vllm_ext_ascend.kernels.ascend.operands import (
    VendorKernel,
    in_nz,
    padded,
    trimmed,
    vendor_bias,
)
from vllm_ext_ascend.kernels.ascend.weight_quant import MSD_TOKENS, PerChannel
from vllm_ext_ascend.kernels.base import (
    EXPERTS,
    Limits,
    Matmul,
    Operands,
    stack_each,
)
from vllm_ext_ascend.kernels.rotating import shared_rotation
from vllm_ext_ascend.weights.scheme import INT8, W8A8, Inputs, Scheme
from vllm_ext_ascend.weights.weight import QuantizedWeight, widen


class Rounding(VendorKernel):
    """`npu_rotate_quant` takes the place of `npu_dynamic_quant`, so a rotation adds no call."""

    scheme: ClassVar[Scheme] = W8A8

    @classmethod
    def limits(cls, matmul: Matmul, experts: bool) -> Limits:
        scheme, columns = matmul.scheme, matmul.columns
        yield (scheme.unrotated, bool(scheme.rotation)) != (cls.scheme, cls.rotates), str(scheme)
        unfused = cls.rotates and not int8_experts.rotates_as_it_rounds(columns)
        yield unfused, f"rotation of {columns} columns on this chip"
        yield from super().limits(matmul, experts)

    def _prepare_rounding(self) -> None:
        scheme, dtype = self.matmul.scheme, self.matmul.dtype
        self._rotation = shared_rotation(scheme, dtype, self.device) if self.rotates else None

    def _round(self, x: torch.Tensor) -> int8_experts.Rounded:
        return int8_experts.rounded(x, self._rotation)

    def rounds_inputs(self, tokens: int) -> bool:
        return True


class Quant(Rounding):
    """Holds the weight as (K, N) in NZ, as vllm-ascend's own W8A8 does."""

    name = "quant"
    repacks = True

    def prepare_block(self, weight: QuantizedWeight) -> Operands:
        self._prepare_rounding()
        return [in_nz(weight.codes.T.contiguous()), widen(weight.scales).view(-1)]

    def apply_block(
        self, x: torch.Tensor, operands: Operands, bias: torch.Tensor | None
    ) -> torch.Tensor:
        codes, scales = operands
        return _product(*self._round(x), codes, scales, bias, x.dtype)

    def token_counts(self) -> Sequence[int]:
        return 1, 130


class RotateQuant(Quant):
    name = "rotate-quant"
    rotates = True


class QuantIfFaster(PerChannel):
    """Where rounding is only allowed, a few tokens keep the exact operator, on the same codes."""

    name = Quant.name

    @classmethod
    def limits(cls, matmul: Matmul, experts: bool) -> Limits:
        allowed = matmul.scheme.weights == INT8 and matmul.scheme.inputs is Inputs.INT8_IF_FASTER
        yield not allowed, str(matmul.scheme)
        yield from super().limits(matmul, experts)

    def prepare_block(self, weight: QuantizedWeight) -> Operands:
        return [*super().prepare_block(weight), widen(weight.scales).view(-1)]

    def apply_block(
        self, x: torch.Tensor, operands: Operands, bias: torch.Tensor | None
    ) -> torch.Tensor:
        import torch_npu

        if not self.rounds_inputs(len(x)):
            return super().apply_block(x, operands[:2], bias)
        codes, _, scales = operands
        rounded, steps = torch_npu.npu_dynamic_quant(x)
        return _product(rounded, steps, codes.T, scales, bias, x.dtype)

    def rounds_inputs(self, tokens: int) -> bool:
        return tokens > MSD_TOKENS

    def variant(self, tokens: int) -> str:
        return self.name if self.rounds_inputs(tokens) else PerChannel.name


class GroupedQuant(Rounding, Grouped):
    name = "grouped quant"
    layers: ClassVar[Sequence[str]] = (EXPERTS,)

    def prepare_experts(self, stacked: QuantizedWeight) -> Operands:
        self._prepare_rounding()
        codes, scales = stack_each(self._lay_out, stacked)
        return [in_nz(codes), scales]

    def _lay_out(self, weight: QuantizedWeight) -> Operands:
        weight = padded(weight, 8)
        dtype = torch.bfloat16 if self.matmul.dtype == torch.bfloat16 else torch.float32
        return [weight.codes.T, widen(weight.scales).to(dtype).view(-1)]

    def apply_sorted(
        self, x: torch.Tensor, stacked: Operands, groups: torch.Tensor, counted: bool
    ) -> torch.Tensor:
        lists = [[tensor] for tensor in stacked]
        out = int8_experts.product(self._round(x), lists, groups, counted, x.dtype)
        return trimmed(out, self.matmul.rows)


class GroupedDequant(GroupedQuant):
    """The 310P's one operator for quantized experts. It rounds the inputs itself."""

    name = "grouped dequant"

    @classmethod
    def limits(cls, matmul: Matmul, experts: bool) -> Limits:
        yield from super().limits(matmul, experts)
        yield matmul.rows % 16 or matmul.columns % 16, "side that is no multiple of 16"

    def _lay_out(self, weight: QuantizedWeight) -> Operands:
        return [weight.codes, widen(weight.scales).view(-1)]

    def apply_sorted(
        self, x: torch.Tensor, stacked: Operands, groups: torch.Tensor, counted: bool
    ) -> torch.Tensor:
        import torch_npu

        ends = groups.cumsum(0) if counted else groups
        return torch_npu.npu_quant_grouped_matmul_dequant(x, *stacked, ends, quant_mode="pertoken")


def _product(
    rounded: torch.Tensor,
    steps: torch.Tensor,
    codes: torch.Tensor,
    scales: torch.Tensor,
    bias: torch.Tensor | None,
    dtype: torch.dtype,
) -> torch.Tensor:
    import torch_npu

    return torch_npu.npu_quant_matmul(
        rounded, codes, scales, pertoken_scale=steps, bias=vendor_bias(bias), output_dtype=dtype
    )
