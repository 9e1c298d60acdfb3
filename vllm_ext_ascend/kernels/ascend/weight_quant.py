"""`npu_weight_quant_batchmatmul`, with operands laid out for its MSD templates.

On A2 and A3 those multiply the stored codes directly, for a few tokens. Any other call expands the
weight through a workspace. The 950 expands it on the chip for any number of tokens.
"""

from collections.abc import Sequence
from typing import ClassVar

import torch

from vllm_ext_ascend.kernels.ascend.chips import chip
from vllm_ext_ascend.kernels.ascend.operands import (
    VendorKernel,
    factors,
    padded,
    transposed_codes,
    trimmed,
    vendor_bias,
    words,
)
from vllm_ext_ascend.kernels.base import Limits, Matmul, Operands
from vllm_ext_ascend.weights.weight import QuantizedWeight

MSD_TOKENS = 64  # For one scale a row.


class PerChannel(VendorKernel):
    """Reads the stored layout as a transposed matrix, which is the one that int4's MSD takes."""

    name = "weight-quant"

    @classmethod
    def limits(cls, matmul: Matmul, experts: bool) -> Limits:
        scheme = matmul.scheme
        yield scheme.group, "groups"
        yield scheme.floating and not (scheme.fp8 and chip() == "950"), f"{scheme} on this chip"
        yield scheme.bits == 4 and chip() == "310P", "int4 on the 310P"
        yield scheme.bits == 4 and (matmul.rows % 8 or matmul.columns % 8), "unaligned int4"
        yield matmul.rows < 2, "single row"
        yield from super().limits(matmul, experts)

    def prepare_block(self, weight: QuantizedWeight) -> Operands:
        codes = words(weight.codes) if weight.scheme.bits == 4 else weight.codes
        return [codes, *(factor.view(-1) for factor in factors(weight, self.matmul.dtype))]

    def apply_block(
        self, x: torch.Tensor, operands: Operands, bias: torch.Tensor | None
    ) -> torch.Tensor:
        import torch_npu

        codes, *others = operands
        if self.matmul.scheme.fp8:
            codes = codes.view(torch.float8_e4m3fn)
        else:
            bias = vendor_bias(bias)
        return torch_npu.npu_weight_quant_batchmatmul(x, codes.T, *others, bias=bias)

    def token_counts(self) -> Sequence[int]:
        return 1, MSD_TOKENS, MSD_TOKENS + 1


class PerGroup(VendorKernel):
    """Holds the weight as (K, N), with N a multiple of 64.

    Up to twice the tokens that its MSD template takes, a large matrix is multiplied in two calls.
    """

    name = "weight-quant"
    repacks = True
    # By `benchmarks.traffic`, two calls break even here, midway through their range of tokens.
    least_weights_for_two_calls: ClassVar[int] = 40_000_000

    def __init__(self, matmul: Matmul, device: torch.device) -> None:
        super().__init__(matmul, device)
        scheme = matmul.scheme
        self._msd_tokens = (scheme.group or 0) // 8
        has_msd = scheme.bits == 4 and scheme.group in (64, 128) and chip() in ("A2", "A3")
        large = matmul.rows * matmul.columns >= self.least_weights_for_two_calls
        self._two_calls = has_msd and large

    @classmethod
    def limits(cls, matmul: Matmul, experts: bool) -> Limits:
        group = matmul.scheme.group or matmul.columns
        yield not 32 <= group < matmul.columns, "groups below 32, or of whole rows"
        yield matmul.scheme.floating, "floating-point weights"
        yield matmul.scheme.bits == 4 and chip() == "310P", "int4 on the 310P"
        yield from super().limits(matmul, experts)

    def prepare_block(self, weight: QuantizedWeight) -> Operands:
        weight = padded(weight, 64)
        codes = transposed_codes(weight.code_values(), weight.scheme.bits)
        return [codes, *(factor.T.contiguous() for factor in factors(weight, self.matmul.dtype))]

    def apply(self, x: torch.Tensor, operands: Operands, bias: torch.Tensor | None) -> torch.Tensor:
        multiply, most = super().apply, self._msd_tokens
        if self._two_calls and most < len(x) <= 2 * most:
            out = torch.cat([multiply(part, operands, bias) for part in x.split(most)])
        else:
            out = multiply(x, operands, bias)
        return trimmed(out, self.matmul.rows)

    def apply_block(
        self, x: torch.Tensor, operands: Operands, bias: torch.Tensor | None
    ) -> torch.Tensor:
        import torch_npu

        bias = vendor_bias(bias, operands[1].shape[1])
        return torch_npu.npu_weight_quant_batchmatmul(
            x, *operands, bias=bias, antiquant_group_size=self.matmul.scheme.group
        )

    def token_counts(self) -> Sequence[int]:
        return 1, self._msd_tokens, self._msd_tokens + 1, MSD_TOKENS + 1
