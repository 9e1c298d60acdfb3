"""vllm-ascend's own W8A8 and W4A8 schemes for experts, on weights that this plugin has loaded.

The vendor holds the weights, rounds the tokens as it dispatches them, and moves experts between
ranks. These subclasses leave its fused operators only where a step must come between the matmuls.
"""

from typing import Any

import torch
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm_ascend.quantization.methods import AscendMoEScheme, get_scheme_class

from vllm_ext_ascend.constants import LOADER
from vllm_ext_ascend.kernels.ascend import int8_experts
from vllm_ext_ascend.kernels.ascend.w4a8 import offset_sums
from vllm_ext_ascend.kernels.base import Operands, stack_each
from vllm_ext_ascend.weights.packing import pack_nibbles
from vllm_ext_ascend.weights.weight import QuantizedWeight, widen

_W8A8: Any = get_scheme_class("W8A8_DYNAMIC", "moe")
_W4A8: Any = get_scheme_class("W4A8_DYNAMIC", "moe")


class _Steps(AscendMoEScheme):
    """The steps of both schemes. The vendor's own take BF16 alone."""

    dtype: torch.dtype
    # The matrix for the second matmul's inputs, and whether those can be massive.
    rotation: torch.Tensor | None = None
    massive = False

    def sums(self, layer: Any) -> Any:
        """Return the bias of each matmul, if they have one."""
        return ()

    def apply_gmm1(self, step: Any) -> torch.Tensor:
        rounded = self._quant_hidden_states(step.hidden_states, step.dynamic_scale)
        return self._product(0, step, rounded)

    def apply_act_quant(self, step: Any, x: torch.Tensor) -> tuple[torch.Tensor, Any]:
        return (x, None) if self.massive else int8_experts.rounded(x, self.rotation)

    def apply_gmm2(self, step: Any, x: torch.Tensor, steps: torch.Tensor | None) -> torch.Tensor:
        if steps is not None:
            return self._product(1, step, (x, steps))
        coarse, fine = (self._product(1, step, term) for term in int8_experts.two_terms(x))
        return coarse.add_(fine)

    def _product(self, index: int, step: Any, inputs: int8_experts.Rounded) -> torch.Tensor:
        weights = self._get_mlp_weights(step.layer)[2 * index : 2 * index + 2]
        operands = *weights, *self.sums(step.layer)[index : index + 1]
        counted = step.group_list_type == 1
        return int8_experts.product(inputs, operands, step.group_list, counted, self.dtype)


class W8A8Experts(_Steps, _W8A8):
    def __init__(self, moe: Any) -> None:
        super().__init__()
        self.dtype = moe.in_dtype
        self._has_fused_operator = int8_experts.fuses(2 * moe.intermediate_size_per_partition)

    def supports_fused_activation(self, activation: MoEActivation) -> bool:
        plain = self._has_fused_operator and self.rotation is None and not self.massive
        return plain and super().supports_fused_activation(activation)

    @staticmethod
    def tensors(stacked: QuantizedWeight) -> dict[str, torch.Tensor]:
        """Return them as in a ModelSlim checkpoint. No operator reads the offsets."""
        offsets = stacked.scales.new_zeros((len(stacked.codes), 1))
        return {"weight": stacked.codes, "weight_scale": stacked.scales, "weight_offset": offsets}


class W4A8Experts(_Steps, _W4A8):
    fused_activations: frozenset[str] = frozenset()  # They would round unrotated values.
    is_per_channel_weight, quant_method = True, LOADER

    def __init__(self, moe: Any) -> None:
        _W8A8.__init__(self)  # W4A8's does the same, after reading a ModelSlim description.
        self.dtype = moe.in_dtype

    def sums(self, layer: Any) -> Any:
        return self._get_mlp_scale_bias(layer)

    @staticmethod
    def tensors(stacked: QuantizedWeight) -> dict[str, torch.Tensor]:
        """Return them as in a ModelSlim checkpoint, with two rows to a byte."""

        def lay_out(weight: QuantizedWeight) -> Operands:
            values, scales = weight.code_values(), widen(weight.scales)
            sums = offset_sums(values, scales.view(-1))
            return pack_nibbles(values.T).view(torch.int8), scales, sums[:, None]

        codes, scales, sums = stack_each(lay_out, stacked)
        return {"weight": codes.mT, "weight_scale": scales, "scale_bias": sums}
