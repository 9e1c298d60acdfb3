"""Whichever kernel vLLM's selectors pick: Machete, Marlin, Humming, CUTLASS or Exllama.

The weight is handed to vLLM's compressed-tensors scheme, which asks the selector and repacks.
"""

import contextlib
import sys
import tempfile
from collections.abc import Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

from vllm_ext_ascend.kernels.base import HALVES, Kernel, Matmul, Operands
from vllm_ext_ascend.weights.packing import codes_of_values, words_of_codes
from vllm_ext_ascend.weights.scheme import FP8, W8A8
from vllm_ext_ascend.weights.weight import QuantizedWeight


class Vllm(Kernel):
    name = "vllm"
    repacks = True

    def __init__(self, matmul: Matmul, device: torch.device) -> None:
        super().__init__(matmul, device)
        self._scheme: Any = None
        self._names: list[str] = []
        self._settings: dict[str, Any] = {}

    @classmethod
    def takes(cls, matmul: Matmul, device: torch.device) -> bool:
        # Its parameters ask for their rank, so it serves only inside an engine.
        state = sys.modules.get("vllm.distributed.parallel_state")
        if not (state and state.model_parallel_is_initialized() and matmul.dtype in HALVES):
            return False
        if matmul.scheme.floating and matmul.scheme.weights != FP8:
            return False
        if matmul.columns % 8 or (matmul.scheme.zero_points and matmul.rows % 8):
            return False
        try:
            _build(matmul, torch.device("meta"))
        except (AssertionError, ValueError):  # No engine is being built, or no kernel takes it.
            return False
        return True

    @classmethod
    def takes_experts(cls, matmul: Matmul, device: torch.device) -> bool:
        return False

    def prepare(self, weight: QuantizedWeight) -> Operands:
        scheme, layer = _build(self.matmul, self.device)
        # The first one stays, since a captured graph holds the address of its workspace.
        self._scheme = self._scheme or scheme
        for name, tensor in _as_stored(weight, _w8a8(self.matmul)).items():
            getattr(layer, name).data.copy_(tensor)
        scheme.process_weights_after_loading(layer)
        state: dict[str, Any] = vars(layer) | layer._parameters | layer._buffers
        self._names = [name for name, value in state.items() if isinstance(value, torch.Tensor)]
        self._names.sort(key=lambda name: -state[name].nbytes)
        self._settings = {
            name: value
            for name, value in state.items()
            if name not in self._names and name not in ("_parameters", "_buffers")
        }
        return [state[name].data for name in self._names]

    def apply(self, x: torch.Tensor, operands: Operands, bias: torch.Tensor | None) -> torch.Tensor:
        layer = SimpleNamespace(**self._settings, **dict(zip(self._names, operands, strict=True)))
        # Marlin wants a bias repacked with the weight, which does not know it.
        out = self._scheme.apply_weights(layer, x, None).contiguous()
        return out if bias is None else out.add_(bias)

    def token_counts(self) -> Sequence[int]:
        return 1, 17, 65, 300

    def rounds_inputs(self, tokens: int) -> bool:
        return _w8a8(self.matmul)

    @property
    def label(self) -> str:
        chosen = getattr(self._scheme, "kernel", None) or getattr(self._scheme, "linear_kernel", "")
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


def _w8a8(matmul: Matmul) -> bool:
    return matmul.scheme == W8A8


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
        strategy = "group" if ours.group else "channel"
        scheme = schemes.CompressedTensorsWNA16(
            strategy, ours.bits, ours.group, symmetric=not ours.zero_points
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
