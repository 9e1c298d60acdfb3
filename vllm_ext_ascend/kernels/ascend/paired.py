"""int4 in groups of 16, as two matmuls with groups of 32 on the stored codes."""

from collections.abc import Sequence

import torch

from vllm_ext_ascend.kernels.ascend.operands import VendorKernel, factors, vendor_bias, words
from vllm_ext_ascend.kernels.base import Limits, Matmul, Operands
from vllm_ext_ascend.weights.weight import QuantizedWeight

_GROUP = 16


class Paired(VendorKernel):
    """Each has every other group's scales, and zeros in x under the groups between."""

    name = "paired"

    @classmethod
    def limits(cls, matmul: Matmul, experts: bool) -> Limits:
        scheme, columns = matmul.scheme, matmul.columns
        yield (scheme.bits, scheme.group, scheme.floating) != (4, _GROUP, False), str(scheme)
        # The documents want a packed axis to be a multiple of 8, and are unclear on which one.
        yield matmul.rows % 8, "rows that are no multiple of 8"
        yield (columns % (2 * _GROUP) or columns <= 2 * _GROUP, f"matrix of {columns} columns")
        yield from super().limits(matmul, experts)

    def prepare_block(self, weight: QuantizedWeight) -> Operands:
        terms = factors(weight, self.matmul.dtype)
        halves = [term[:, first::2].contiguous() for first in (0, 1) for term in terms]
        return [words(weight.codes), *halves]

    def apply_block(
        self, x: torch.Tensor, operands: Operands, bias: torch.Tensor | None
    ) -> torch.Tensor:
        import torch_npu

        codes, *terms = (operand.T for operand in operands)
        keep = torch.eye(2, dtype=x.dtype, device=x.device).view(2, 1, 2, 1)
        inputs = (x.view(1, -1, 2, _GROUP) * keep).view(2, *x.shape)
        middle = len(terms) // 2
        halves = (inputs[0], terms[:middle], vendor_bias(bias)), (inputs[1], terms[middle:], None)
        even, odd = (
            torch_npu.npu_weight_quant_batchmatmul(
                half, codes, *its_terms, bias=its_bias, antiquant_group_size=2 * _GROUP
            )
            for half, its_terms, its_bias in halves
        )
        return even.add_(odd)

    def token_counts(self) -> Sequence[int]:
        return 1, 65
