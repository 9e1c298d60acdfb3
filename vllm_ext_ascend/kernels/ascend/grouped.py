"""`npu_grouped_matmul`: for routed experts, and as the one operator that takes groups of 16."""

from collections.abc import Sequence
from typing import ClassVar

import torch

from vllm_ext_ascend.kernels.ascend.chips import chip
from vllm_ext_ascend.kernels.ascend.operands import (
    LONGEST,
    VendorKernel,
    factors,
    padded,
    transposed_codes,
    trimmed,
    vendor_bias,
)
from vllm_ext_ascend.kernels.base import (
    EXPERTS,
    LINEARS,
    Limits,
    Matmul,
    Operands,
    stack_each,
)
from vllm_ext_ascend.weights.weight import QuantizedWeight


class Grouped(VendorKernel):
    """Operands are codes, scales and offsets, each with the experts as its first dimension.

    The operator takes no int8 in groups. Such a matrix is held as its high nibbles beside its low
    ones, which is exact and takes the same bytes, and meets each input twice.
    """

    name = "grouped"
    layers: ClassVar[Sequence[str]] = (LINEARS, EXPERTS)
    repacks = True

    def __init__(self, matmul: Matmul, device: torch.device) -> None:
        super().__init__(matmul, device)
        self._split = _splits(matmul)
        self._no_offsets: dict[torch.Size, torch.Tensor] = {}

    @classmethod
    def limits(cls, matmul: Matmul, experts: bool) -> Limits:
        yield matmul.scheme.floating, "floating-point weights"
        yield matmul.scheme.group == 16 and chip() == "950", "groups of 16 on the 950"
        yield _splits(matmul) and 2 * matmul.columns > LONGEST, "int8 in groups of so many columns"
        yield from super().limits(matmul, experts)

    def prepare_block(self, weight: QuantizedWeight) -> Operands:
        return self._with_offsets([tensor[None].contiguous() for tensor in self._lay_out(weight)])

    def prepare_experts(self, stacked: QuantizedWeight) -> Operands:
        return self._with_offsets(stack_each(self._lay_out, stacked))

    def _with_offsets(self, operands: list[torch.Tensor]) -> Operands:
        """The operator needs offsets even where there are none."""
        return operands if len(operands) > 2 else [*operands, self._zeros_like(operands[1])]

    def _zeros_like(self, scales: torch.Tensor) -> torch.Tensor:
        """All layers share them. They are cleared anew, since level-2 sleep discards them."""
        with torch.inference_mode():
            return self._no_offsets.setdefault(scales.shape, torch.empty_like(scales)).zero_()

    def _lay_out(self, weight: QuantizedWeight) -> Operands:
        weight = padded(weight, 8)
        values, bits = weight.code_values(), weight.scheme.bits
        terms = factors(weight, self.matmul.dtype)
        if self._split:
            scales, offsets = [*terms, torch.zeros_like(terms[0])][:2]
            low = values.int() & 0x0F
            values, bits = torch.cat([(values - low) // 16, low - 8], dim=1), 4
            terms = [
                torch.cat([scales * 16, scales], dim=1),
                torch.cat([offsets / 16, torch.full_like(offsets, 8)], dim=1),
            ]
        terms = [term.T if weight.scheme.group else term.view(-1) for term in terms]
        return [transposed_codes(values, bits), *terms]

    def apply(self, x: torch.Tensor, operands: Operands, bias: torch.Tensor | None) -> torch.Tensor:
        return trimmed(super().apply(x, operands, bias), self.matmul.rows)

    def apply_block(
        self, x: torch.Tensor, operands: Operands, bias: torch.Tensor | None
    ) -> torch.Tensor:
        bias = vendor_bias(bias, operands[1].shape[-1])
        ends = torch.full((1,), len(x), dtype=torch.int64, device=x.device)
        biases = None if bias is None else [bias[None]]
        return self.multiply(x, operands, bias=biases, **grouping(x, ends, counted=False))

    def apply_sorted(
        self, x: torch.Tensor, stacked: Operands, groups: torch.Tensor, counted: bool
    ) -> torch.Tensor:
        """`x` is sorted by expert. `groups` holds each one's count of rows, or else their end."""
        return trimmed(self.multiply(x, stacked, **grouping(x, groups, counted)), self.matmul.rows)

    def apply_experts(self, x: torch.Tensor, ids: torch.Tensor, stacked: Operands) -> torch.Tensor:
        """Only the check and `doctor` call this. In a model, vllm-ascend sorts the tokens."""
        inputs = x if x.ndim == 3 else x.unsqueeze(1).expand(*ids.shape, -1)
        experts = torch.arange(len(stacked[0]), device=x.device)
        flat = torch.where(ids < 0, len(experts), ids).flatten()
        order, counts = flat.float().argsort(), (flat == experts[:, None]).sum(1)
        out = self.apply_sorted(inputs.flatten(0, 1)[order], stacked, counts, counted=True)
        out = out[order.float().argsort()].view(*ids.shape, -1)
        return torch.where(ids[..., None] < 0, 0, out)

    def multiply(self, x: torch.Tensor, operands: Operands, **options: object) -> torch.Tensor:
        import torch_npu

        codes, scales, offsets = operands
        x = torch.cat([x, x], dim=1) if self._split else x
        return torch_npu.npu_grouped_matmul(
            [x], [codes], antiquant_scale=[scales], antiquant_offset=[offsets], **options
        )[0]

    def token_counts(self) -> Sequence[int]:
        return 1, 130  # Beyond 64 tokens an expert, int8 leaves its MSD template.


class GroupedApart(Grouped):
    """For experts with an offset for each group, which CANN reads but does not document.

    The operator gets zeros. The offsets' share is a dense product with each group's mean input.
    """

    name = "grouped apart"
    layers = (EXPERTS,)

    @classmethod
    def limits(cls, matmul: Matmul, experts: bool) -> Limits:
        offsets = _splits(matmul) or (matmul.scheme.zero_points and matmul.scheme.group)
        yield not offsets, "weights without an offset for each group"
        yield from super().limits(matmul, experts)

    def prepare_experts(self, stacked: QuantizedWeight) -> Operands:
        codes, scales, offsets = super().prepare_experts(stacked)
        shares = (offsets.float() * scales.float()).unflatten(1, (1 + self._split, -1)).sum(1)
        shares = (shares * (self.matmul.scheme.group or 1)).to(scales.dtype)
        return [codes, scales, self._zeros_like(scales), shares]

    def multiply(self, x: torch.Tensor, operands: Operands, **options: object) -> torch.Tensor:
        import torch_npu

        *symmetric, shares = operands
        means = x.view(len(x), shares.shape[1], -1).mean(-1)
        rest = torch_npu.npu_grouped_matmul([means], [shares], **options)[0]
        return super().multiply(x, symmetric, **options).add_(rest)


def _splits(matmul: Matmul) -> bool:
    return matmul.scheme.bits == 8 and matmul.scheme.group is not None


def add_biases(
    x: torch.Tensor, biases: torch.Tensor, groups: torch.Tensor, counted: bool
) -> torch.Tensor:
    """`x` is sorted by expert. A product with ones gives each row its bias, with no gather."""
    import torch_npu

    ones, options = x.new_ones((len(x), 1)), grouping(x, groups, counted)
    return torch_npu.npu_grouped_matmul([ones], [biases[:, None]], **options)[0].add_(x)


def grouping(x: torch.Tensor, groups: torch.Tensor, counted: bool) -> dict[str, object]:
    """One tensor in and one out, with the groups along the tokens."""
    return {
        "split_item": 2,
        "group_type": 0,
        "group_list": groups,
        "group_list_type": int(counted),
        "output_dtype": x.dtype,
    }
