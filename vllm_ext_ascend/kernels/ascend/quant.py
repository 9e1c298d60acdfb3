"""W8A8: inputs are rounded to int8, one scale a token, and both sides stay integers."""

import torch

from vllm_ext_ascend.kernels.ascend.grouped import Grouped
from vllm_ext_ascend.kernels.ascend.operands import vendor_bias
from vllm_ext_ascend.kernels.ascend.weight_quant import MSD_TOKENS, PerChannel
from vllm_ext_ascend.kernels.base import Activations, Matmul, Operands
from vllm_ext_ascend.weights.scheme import INT8
from vllm_ext_ascend.weights.weight import QuantizedWeight, widen


class Quant(PerChannel):
    """Where rounding is only allowed, a few tokens keep the exact operator, on the same codes."""

    name = "quant"

    @classmethod
    def takes(cls, matmul: Matmul, device: torch.device) -> bool:
        allowed = matmul.scheme == INT8 and matmul.activations is not Activations.FLOAT
        return allowed and super().takes(matmul, device)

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
        return torch_npu.npu_quant_matmul(
            *(rounded, codes.T, scales),
            pertoken_scale=steps,
            bias=vendor_bias(bias),
            output_dtype=x.dtype,
        )

    def rounds_inputs(self, tokens: int) -> bool:
        return self.matmul.activations is Activations.INT8 or tokens > MSD_TOKENS

    def variant(self, tokens: int) -> str:
        return self.name if self.rounds_inputs(tokens) else PerChannel.name


class GroupedQuant(Grouped):
    name = "grouped quant"

    @classmethod
    def takes(cls, matmul: Matmul, device: torch.device) -> bool:
        return False

    @classmethod
    def takes_experts(cls, matmul: Matmul, device: torch.device) -> bool:
        w8a8 = matmul.scheme == INT8 and matmul.activations is Activations.INT8
        return w8a8 and super().takes_experts(matmul, device)

    def prepare_experts(self, stacked: QuantizedWeight) -> Operands:
        codes, scales, _ = super().prepare_experts(stacked)
        return [codes, scales if scales.dtype == torch.bfloat16 else scales.float()]

    def multiply(self, x: torch.Tensor, operands: Operands, **options: object) -> torch.Tensor:
        import torch_npu

        codes, scales = operands
        rounded, steps = torch_npu.npu_dynamic_quant(x)
        return torch_npu.npu_grouped_matmul(
            [rounded], [codes], scale=[scales], per_token_scale=[steps], **options
        )[0]

    def rounds_inputs(self, tokens: int) -> bool:
        return True
