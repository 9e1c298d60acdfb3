"""Whichever kernel vLLM's selectors pick: Machete, Marlin, Humming, CUTLASS and others.

The weight is handed to vLLM's compressed-tensors scheme, which asks the selector and repacks.
"""

import contextlib
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

from vllm_ext_ascend.kernels.base import HALVES, LINEARS, Kernel, Limits, Matmul, Operands
from vllm_ext_ascend.kernels.cuda.humming import Humming, can_overflow, is_aligned, rotation_gain
from vllm_ext_ascend.kernels.selection import is_skipped
from vllm_ext_ascend.weights.packing import codes_of_values, words_of_codes
from vllm_ext_ascend.weights.scheme import FP8, GROUPS, W8A8, Inputs
from vllm_ext_ascend.weights.weight import QuantizedWeight

_FIRST_FORM = 2  # A size of 1 would broadcast, and let a reload change a layer's form unnoticed.


@dataclass
class _Form:
    """How a prepared weight is read. Humming recodes one that never uses its lowest code."""

    config: Any
    places: dict[str, int]
    scheme: Any = field(compare=False)
    settings: dict[str, Any] = field(compare=False)


class HummingCutlass(Humming):
    """Humming rotates and rounds the inputs, and vLLM's CUTLASS kernel multiplies.

    On Hopper, Humming's own int8 product takes up to twice as long for a large batch.
    """

    name = "humming_cutlass"

    @classmethod
    def limits(cls, matmul: Matmul, experts: bool) -> Limits:
        yield (matmul.scheme.bits, matmul.scheme.inputs) != (8, Inputs.INT8), str(matmul.scheme)
        yield matmul.rows % 16, "rows that are no multiple of 16"
        usable = "vllm" in sys.modules and not is_skipped(Humming.name)
        yield not usable, "weights outside vLLM, or with humming skipped"
        yield from super().limits(matmul, experts)
        yield torch.cuda.get_device_capability()[0] != 9, "GPU but sm_90"

    def prepare(self, weight: QuantizedWeight) -> Operands:
        scales = weight.scales.float() * rotation_gain(weight.scheme)
        return [weight.codes, scales.contiguous(), *self._signs()]

    def apply(self, x: torch.Tensor, operands: Operands, bias: torch.Tensor | None) -> torch.Tensor:
        from vllm._custom_ops import cutlass_scaled_mm

        codes, scales, *signs = operands
        rounded, token_scales = self._rounded(x, signs)
        return cutlass_scaled_mm(rounded, codes.T, token_scales, scales, x.dtype, bias)


class Vllm(Kernel):
    name = "vllm"
    layers, dtypes = (LINEARS,), HALVES
    repacks = True

    def __init__(self, matmul: Matmul, device: torch.device) -> None:
        super().__init__(matmul, device)
        self._forms: list[_Form] = []

    @classmethod
    def limits(cls, matmul: Matmul, experts: bool) -> Limits:
        # Its parameters ask for their rank.
        state, scheme = sys.modules.get("vllm.distributed.parallel_state"), matmul.scheme
        yield not (state and state.model_parallel_is_initialized()), "weights outside an engine"
        yield scheme.floating and scheme.weights != FP8, str(scheme)
        yield matmul.columns % 8 or (scheme.zero_points and matmul.rows % 8), "unaligned matrix"
        try:
            chosen = type(_chosen(_build(matmul, torch.device("meta"))[0])).__name__
        except (AssertionError, ValueError):  # No engine is being built, or no kernel takes it.
            yield True, f"{scheme} of this shape on this GPU"
        else:  # vLLM selects Humming for shapes that Humming then refuses.
            humming = chosen.startswith("Humming")
            yield humming and not is_aligned(matmul), "unaligned matrix"
            yield humming and can_overflow(matmul) and not _group(matmul), f"{scheme} in float16"

    def prepare(self, weight: QuantizedWeight) -> Operands:
        scheme, layer = _build(self.matmul, self.device)
        for name, tensor in _as_stored(weight, _w8a8(self.matmul)).items():
            getattr(layer, name).data.copy_(tensor)  # A row's one scale fills all its groups.
        scheme.process_weights_after_loading(layer)
        state: dict[str, Any] = vars(layer) | layer._parameters | layer._buffers
        del state["_parameters"], state["_buffers"]
        tensors = {name: t for name, t in state.items() if isinstance(t, torch.Tensor)}
        # vLLM keeps some tensors under two names, and marks those that no kernel reads any more.
        live = {name: t for name, t in tensors.items() if not getattr(t, "retired", False)}
        operands = sorted({id(t): t for t in live.values()}.values(), key=lambda t: -t.nbytes)
        places = {name: [*map(id, operands)].index(id(t)) for name, t in live.items()}
        config = getattr(_chosen(scheme), "layer_config", None)
        form = _Form(config, places, scheme, state | dict.fromkeys(tensors))
        # The first of each form stays, since a captured graph holds the address of its workspace.
        if form not in self._forms:
            self._forms.append(form)
        # Machete rounds a zero point times its scale, which moves all of a group's weights alike.
        if self.matmul.scheme.zero_points and self.label.startswith("Machete"):
            self.slack = 2 * torch.finfo(self.matmul.dtype).eps
        # An empty operand names the form by its shape, which the host reads without waiting.
        marker = weight.codes.new_empty((0, _FIRST_FORM + self._forms.index(form)))
        return [*(tensor.data for tensor in operands), marker]

    def apply(self, x: torch.Tensor, operands: Operands, bias: torch.Tensor | None) -> torch.Tensor:
        form = self._forms[operands[-1].shape[1] - _FIRST_FORM]
        tensors = {name: operands[place] for name, place in form.places.items()}
        layer = SimpleNamespace(**form.settings | tensors)
        # Marlin wants a bias repacked with the weight, which does not know it.
        out = form.scheme.apply_weights(layer, x, None).contiguous()
        return out if bias is None else out.add_(bias)

    def token_counts(self) -> Sequence[int]:
        return 1, 17, 65, 300

    def rounds_inputs(self, tokens: int) -> bool:
        return _w8a8(self.matmul)

    @property
    def label(self) -> str:
        chosen = self._forms and _chosen(self._forms[0].scheme)
        return type(chosen).__name__ if chosen else self.name


@contextlib.contextmanager
def without_an_engine(dtype: torch.dtype) -> Iterator[None]:
    """Give vLLM's kernels what they look up: a config, and a group of one rank."""
    from vllm import distributed
    from vllm.config import VllmConfig, set_current_vllm_config

    config = VllmConfig()
    with set_current_vllm_config(config), tempfile.TemporaryDirectory() as scratch:
        distributed.init_distributed_environment(1, 0, f"file://{scratch}/store", 0, "gloo")
        distributed.ensure_model_parallel_initialized(1, 1)
        config.model_config = SimpleNamespace(dtype=dtype)
        try:
            yield
        finally:
            config.model_config = None
            distributed.destroy_model_parallel()
            distributed.destroy_distributed_environment()


def _chosen(scheme: Any) -> Any:
    return getattr(scheme, "kernel", None) or getattr(scheme, "linear_kernel", None)


def _w8a8(matmul: Matmul) -> bool:
    """From sm_100 on, vLLM still selects CUTLASS for int8 inputs, but has no such kernel."""
    from vllm.platforms import current_platform

    return matmul.scheme == W8A8 and not current_platform.has_device_capability(100)


def _group(matmul: Matmul) -> int | None:
    """Where a row's scale would come too late, it is repeated in groups, which come in time."""
    if matmul.scheme.floating or not can_overflow(matmul):
        return matmul.scheme.group
    return next((group for group in reversed(GROUPS) if matmul.columns % group == 0), None)


def _build(matmul: Matmul, device: torch.device) -> tuple[Any, nn.Module]:
    from compressed_tensors.quantization import QuantizationArgs
    from vllm.model_executor.layers.quantization.compressed_tensors import schemes

    ours = matmul.scheme
    if ours.fp8:
        arguments = QuantizationArgs(num_bits=8, type="float", strategy="channel")
        scheme = schemes.CompressedTensorsW8A16Fp8(arguments, is_static_input_scheme=False)
    elif _w8a8(matmul):
        scheme = schemes.CompressedTensorsW8A8Int8("channel", False, input_symmetric=True)
    else:
        group = _group(matmul)
        scheme = schemes.CompressedTensorsWNA16(
            "group" if group else "channel", ours.bits, group, symmetric=not ours.zero_points
        )
    layer = nn.Module()
    # What a linear layer has, and some kernels read.
    vars(layer).update(
        bias=None,
        has_bias=False,
        prefix="ext_ascend",
        params_dtype=matmul.dtype,
        input_size=matmul.columns,
        output_size=matmul.rows,
        input_size_per_partition=matmul.columns,
        output_size_per_partition=matmul.rows,
        output_partition_sizes=[matmul.rows],
    )
    sizes = ("input_size", "output_size", "input_size_per_partition", "output_partition_sizes")
    with device:
        scheme.create_weights(
            layer=layer,
            params_dtype=matmul.dtype,
            weight_loader=None,
            **{name: getattr(layer, name) for name in sizes},
        )
    return scheme, layer


def _as_stored(weight: QuantizedWeight, w8a8: bool) -> dict[str, torch.Tensor]:
    if weight.scheme.fp8:
        return {"weight": weight.codes.view(torch.float8_e4m3fn), "weight_scale": weight.scales}
    if w8a8:
        return {"weight": weight.codes, "weight_scale": weight.scales}
    return packed_tensors(weight) | {"weight_shape": torch.tensor([weight.rows, weight.columns])}


def packed_tensors(weight: QuantizedWeight) -> dict[str, torch.Tensor]:
    """Return an integer weight, or stacked ones, as compressed-tensors packs them."""
    bits = weight.scheme.bits
    tensors = {"weight_packed": words_of_codes(weight.codes, bits), "weight_scale": weight.scales}
    if weight.zeros is not None:
        zeros = codes_of_values(weight.zeros.mT, bits)
        tensors["weight_zero_point"] = words_of_codes(zeros, bits).mT
    return tensors
