"""Experts on Ascend: vllm-ascend routes the tokens, and multiplies them too if they are int8."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from vllm.config import get_current_vllm_config, set_current_vllm_config
from vllm_ascend.ascend_config import get_ascend_config
from vllm_ascend.quantization.method_adapters import AscendFusedMoEMethod
from vllm_ascend.quantization.methods import get_scheme_class

from vllm_ext_ascend import kernels, settings
from vllm_ext_ascend.errors import InputError
from vllm_ext_ascend.kernels.ascend.chips import chip
from vllm_ext_ascend.kernels.ascend.grouped import Grouped
from vllm_ext_ascend.kernels.ascend.w4a8 import W4A8Kernel
from vllm_ext_ascend.kernels.rotating import shared_rotation, times_blocks
from vllm_ext_ascend.layers import parameters
from vllm_ext_ascend.layers.experts.biased import with_biases
from vllm_ext_ascend.layers.experts.method import LoadsExpertWeights
from vllm_ext_ascend.layers.experts.weights import DOWN, UP, ExpertWeights
from vllm_ext_ascend.layers.report import report_held
from vllm_ext_ascend.logs import logger
from vllm_ext_ascend.patching import wrap
from vllm_ext_ascend.planning.holding import check_expert_scheme
from vllm_ext_ascend.weights.conversion import row_norms
from vllm_ext_ascend.weights.massive import peak_gain
from vllm_ext_ascend.weights.rotation import counter_rotate
from vllm_ext_ascend.weights.scheme import W4A8, W8A8


def ascend_method(weights: ExpertWeights, moe: Any, options: dict[str, Any]) -> Any:
    """Take the vendor's scheme wherever it has one for these weights."""
    up, down = matmuls = [weights.matmul(prefix, moe) for prefix in (UP, DOWN)]
    schemes = {matmul.scheme.unrotated for matmul in matmuls}
    scheme: Any = None
    if chip() != "310P":
        from vllm_ext_ascend.layers.experts.vendor_int8 import W4A8Experts, W8A8Experts

        if schemes == {W8A8}:
            scheme = _fitted(W8A8Experts, moe)(moe)
        elif schemes == {W4A8} and all(map(W4A8Kernel.takes_unpadded, matmuls)):
            scheme = _fitted(W4A8Experts, moe)(moe)
    held = f"the experts of {weights.name} are {up.scheme}"
    ascend = get_ascend_config()
    moves = get_current_vllm_config().parallel_config.enable_eplb or (
        getattr(ascend.eplb_config, "dynamic_eplb", False)
    )
    if moe.has_bias:
        _check_biases(weights.name, moe, moves)
    if ascend.enable_fused_mc2 and (scheme is None or down.scheme.rotation):
        raise InputError(f"{held}, which fused MC2 cannot serve; drop enable_fused_mc2")
    if scheme is not None:
        return VendorExpertsMethod(weights, scheme, moe, **options)
    if moves:
        raise InputError(
            f"{held}, but vllm-ascend moves only W8A8 and W4A8 experts between ranks; drop "
            f"dynamic_eplb and --enable-eplb, or {settings.ASK_FOR_INT8}"
        )
    for each in schemes:
        check_expert_scheme(weights.name, each, chip())
    return GroupedExpertsMethod(weights, moe, **options)


def _fitted(scheme: type, moe: Any) -> type:
    return with_biases(scheme) if moe.has_bias else scheme


def _check_biases(name: str, moe: Any, moves: bool) -> None:
    """Each of these paths multiplies quantized experts by itself, and knows of no bias."""
    obstacles = {
        "the 310P lacks; use an A2, A3 or 950": chip() == "310P",
        "fused MC2 would leave out; drop enable_fused_mc2": get_ascend_config().enable_fused_mc2,
        "vllm-ascend's LoRA would leave out; drop --enable-lora": moe.is_lora_enabled,
        "would not move with them; drop dynamic_eplb and --enable-eplb": moves,
    }
    if obstacle := next((text for text, stands in obstacles.items() if stands), None):
        raise InputError(f"the quantized experts of {name} have biases, which {obstacle}")


class VendorExpertsMethod(LoadsExpertWeights, AscendFusedMoEMethod):
    """`peak_gain` is that of this rank's experts, if their second matmul is left unprotected."""

    peak_gain: float | None = None
    _rotation: torch.Tensor | None = None

    def __init__(self, weights: ExpertWeights, scheme: Any, moe: Any, **options: Any) -> None:
        super().__init__(scheme, moe, **options)
        self.weights, self._config = weights, get_current_vllm_config()

    def create_weights(self, layer: Any, *args: Any, **kwargs: Any) -> None:
        super().create_weights(layer, *args, **kwargs)
        layer.forward_impl = functools.partial(self._forward, layer.forward_impl)

    def _forward(self, original: Callable[..., Any], *, hidden_states: Any, **others: Any) -> Any:
        """The router and shared experts have their inputs by now, and no rank has rounded any."""
        if self._rotation is not None:
            hidden_states = times_blocks(hidden_states, self._rotation)
        return original(hidden_states=hidden_states, **others)

    def leave_unrounded(self, massive: bool) -> None:
        self.quant_method.massive = massive
        if massive and get_ascend_config().enable_fused_mc2 and self.moe.use_ep:
            logger.warning(
                "Fused MC2 rounds the massive inputs of %s all the same, as for vllm-ascend's own "
                "W8A8; drop enable_fused_mc2 for more exact answers",
                self.weights.name,
            )

    def process_weights_after_loading(self, layer: Any) -> None:
        before = set(vars(layer))
        self._rotation, self.quant_method.rotation = (self._hand_over(layer, p) for p in (UP, DOWN))
        with set_current_vllm_config(self._config):  # A reload sets none.
            super().process_weights_after_loading(layer)
        # A reload writes into parameters alone, and a graph reads nothing else afterwards.
        for name in set(vars(layer)) - before:
            if isinstance(tensor := getattr(layer, name), torch.Tensor):
                delattr(layer, name)
                parameters.keep(layer, name, tensor)

    def _hand_over(self, layer: nn.Module, prefix: str) -> torch.Tensor | None:
        """Return the rotation that its inputs need."""
        weights, dtype = self.weights, self.moe.in_dtype
        stacked = weights.loaded(layer, prefix)
        matmul, device = kernels.Matmul.of(stacked, dtype), stacked.codes.device
        _require_grouped(kernels.select(matmul, device, experts=True), weights.modules[prefix])
        converted = stacked.scheme.signs and not weights.matmul(DOWN, self.moe).scheme.rotation
        if prefix == UP and converted and self.moe.is_act_and_mul:
            self.peak_gain = peak_gain(row_norms(stacked))
        parameters.keep_operands(layer, weights.modules[prefix], [], prefix)
        tensors = self.quant_method.tensors(stacked)
        for name, tensor in tensors.items():
            parameters.keep(layer, prefix + name, tensor)
        kernel = f"vllm-ascend's {self.quant_method.quant_type.name}"
        name = f"{weights.name}.{prefix[:-1]}"
        count = len(stacked.codes) * stacked.rows * stacked.columns
        report_held(name, weights.stored(prefix), kernel, matmul, tensors.values(), count)
        return shared_rotation(stacked.scheme, dtype, device) if stacked.scheme.rotation else None


def adapt_experts(original: Callable[..., None], wrapper: Any, base_layer: Any) -> None:
    """vllm-ascend gives a LoRA adapter the rotated tokens, so its first matrices are turned too."""
    original(wrapper, base_layer)
    method = base_layer.routed_experts.quant_method
    if not isinstance(method, VendorExpertsMethod):
        return
    scheme = method.weights.matmul(UP, method.moe).scheme

    def set_lora(load: Callable[..., None], index: int, *args: Any, **kwargs: Any) -> None:
        load(index, *args, **kwargs)
        for stack in wrapper.w13_lora_a_stacked:
            stack[index] = counter_rotate(stack[index].float(), scheme.rotation or 1, scheme.signs)

    wrap(wrapper, "set_lora", set_lora)


class _GroupedScheme(get_scheme_class("W4A16", "moe")):  # type: ignore[misc]
    """As for W4A16, tokens travel in 16 bits whatever the weights are."""

    def __init__(self, weights: ExpertWeights) -> None:
        self._weights = weights
        self.dynamic_eplb = False

    def apply_gmm1(self, mlp_compute_input: Any) -> torch.Tensor:
        return self._multiply(UP, mlp_compute_input.hidden_states, mlp_compute_input)

    def apply_gmm2(
        self, mlp_compute_input: Any, hidden_states: torch.Tensor, _: Any
    ) -> torch.Tensor:
        return self._multiply(DOWN, hidden_states, mlp_compute_input)

    def _multiply(self, prefix: str, x: torch.Tensor, step: Any) -> torch.Tensor:
        kernel, operands = self._weights.prepared(step.layer, prefix)
        return kernel.apply_sorted(x, operands, step.group_list, counted=step.group_list_type == 1)


class GroupedExpertsMethod(LoadsExpertWeights, AscendFusedMoEMethod):
    """For any other weights, on this plugin's grouped kernels."""

    def __init__(self, weights: ExpertWeights, moe: Any, **options: Any) -> None:
        super().__init__(_fitted(_GroupedScheme, moe)(weights), moe, **options)
        self.weights = weights

    def process_weights_after_loading(self, layer: Any) -> None:
        self.weights.prepare(layer)
        for prefix, module in self.weights.modules.items():
            _require_grouped(self.weights.prepared(layer, prefix)[0], module)


def _require_grouped(kernel: kernels.Kernel, module: object) -> None:
    """The portable kernel reads the routing on the host, which a graph cannot."""
    if not isinstance(getattr(kernel, "inner", kernel), Grouped):
        raise InputError(
            f"no grouped kernel takes {module} or passed its check; keep the experts "
            "dense, and report what `vllm-ext-ascend doctor --json` prints"
        )
