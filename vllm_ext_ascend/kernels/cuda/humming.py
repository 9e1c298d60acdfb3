"""Humming, which vLLM installs: one kernel rotates and rounds the inputs, and one multiplies.

It takes rotated weights, and the floating-point ones for which vLLM's schemes have no safe kernel
with exact inputs. Importing it may start a build, so that waits for the first weight.
"""

import functools
import json
import math
import os
from collections.abc import Sequence
from importlib import metadata
from typing import Any, NamedTuple

import torch
from packaging.version import Version

from vllm_ext_ascend.kernels.base import HALVES, LINEARS, Kernel, Limits, Matmul, Operands
from vllm_ext_ascend.planning.chips import FUSED_ROTATION
from vllm_ext_ascend.weights.packing import words_of_codes
from vllm_ext_ascend.weights.rotation import norm_of_rotation
from vllm_ext_ascend.weights.scheme import GROUPS, Inputs, Scheme
from vllm_ext_ascend.weights.weight import QuantizedWeight

OLDEST = "0.1.20"
_TENSORS = ("weight", "weight_scale", "weight_scale_2")
_LOCKS = 8  # For each multiprocessor.


class Schemas(NamedTuple):
    weight: Any
    inputs: Any


@functools.cache
def is_installed() -> bool:
    builds = metadata.distributions(name="humming-kernels")
    return any(Version(build.version) >= Version(OLDEST) for build in builds)


def is_aligned(matmul: Matmul) -> bool:
    """Humming asserts that a token's inputs and outputs are whole units of 16 bytes."""
    return not (matmul.rows % 8 or matmul.columns % (16 if matmul.scheme.rotation else 8))


def can_overflow(matmul: Matmul) -> bool:
    """Humming, and Marlin for int4, narrow a sum of codes before they apply a row's one scale."""
    return matmul.dtype == torch.float16 and not matmul.scheme.group


def rounds_inputs(scheme: Scheme) -> bool:
    """On sm_100 to sm_119 int8 inputs are slower than exact ones."""
    return scheme.inputs is Inputs.INT8 and torch.cuda.get_device_capability()[0] not in (10, 11)


def schemas(scheme: Scheme) -> Schemas:
    """Every weight has a second scale, for the whole matrix. `repacked` says why."""
    from humming.schema import HummingInputSchema, HummingWeightSchema

    floats = {4: "float4e2m1", 8: "float8e4m3"}
    weight = HummingWeightSchema(
        b_dtype=floats[scheme.bits] if scheme.floating else f"uint{scheme.bits}",
        weight_scale_group_size=scheme.group or 0,
        weight_scale_2_type="tensor",
        hadamard_block_size=min(scheme.rotation or 0, FUSED_ROTATION),
    )
    return Schemas(weight, HummingInputSchema(a_dtype="int8" if rounds_inputs(scheme) else None))


def rotation_gain(scheme: Scheme) -> float:
    """Humming's rotation is orthonormal, and a wider block's first step is a sum and difference."""
    block = scheme.rotation or 1
    return norm_of_rotation(block) / math.sqrt(max(block / FUSED_ROTATION, 1))


def repacked(weight: QuantizedWeight, dtype: torch.dtype) -> tuple[Any, dict[str, torch.Tensor]]:
    """Return Humming's config and tensors for a weight, or for stacked ones.

    Humming narrows a sum to `dtype` before it applies the row's scale, and a sum of codes would
    overflow float16. So the scales' magnitude goes into the matrix's scale, which applies before
    that, in float32. It also carries the rotation's gain.
    """
    from humming.transform import prepare_and_transform_humming_tensors

    scheme, codes, scales = weight.scheme, weight.codes, weight.scales.float()
    largest = scales.abs().amax((-2, -1), keepdim=True).clamp(torch.finfo(torch.float32).tiny)
    magnitude, gain = largest.log2().ceil().exp2(), rotation_gain(scheme)
    words = codes.view(torch.int32) if scheme.floating else words_of_codes(codes, scheme.bits)
    stored = words, (scales / magnitude).to(dtype), (magnitude * gain).flatten()
    return prepare_and_transform_humming_tensors(
        dict(zip(_TENSORS, stored, strict=True)),
        weight.rows,
        weight.columns,
        *schemas(scheme),
        num_experts=len(codes) if codes.ndim == 3 else None,
        pad_n_to_multiple=256,
        pad_k_to_multiple=128,
        torch_dtype=dtype,
        device=codes.device,
    )


def _mixed(x: torch.Tensor, signs: torch.Tensor) -> torch.Tensor:
    """Sylvester's matrix is [[H, H], [H, -H]], so this leaves blocks half as wide to rotate.

    Tokens keep their own dimension. Merged with the blocks, they would make Inductor index modulo
    their count, and load one value at a time.
    """
    first, second = x.contiguous().unflatten(-1, (-1, 2, FUSED_ROTATION)).split(1, dim=-2)
    return torch.addcmul(first, second, signs).view(-1, x.shape[-1])


class Humming(Kernel):
    name = "humming"
    repacks = True
    rotates = True
    layers, dtypes = (LINEARS,), HALVES  # vLLM's own layer of experts calls Humming for those.

    def __init__(self, matmul: Matmul, device: torch.device) -> None:
        super().__init__(matmul, device)
        self._block = matmul.scheme.rotation or 0
        self.has_operator = self._block > FUSED_ROTATION
        self._invariant = os.environ.get("VLLM_BATCH_INVARIANT") == "1"
        self._compute = json.dumps({"gemm_type": "dense", "use_batch_invariant": self._invariant})

    @classmethod
    def limits(cls, matmul: Matmul, experts: bool) -> Limits:
        scheme = matmul.scheme
        rotated = scheme.rotation and not (scheme.group or scheme.zero_points or scheme.floating)
        floats = scheme.floating and (scheme.group in GROUPS or can_overflow(matmul))
        yield not (rotated or floats), str(scheme)
        yield not is_aligned(matmul), "rows or columns that are not whole units of 16 bytes"
        yield not is_installed(), f"weights without humming-kernels {OLDEST} or later"

    def prepare(self, weight: QuantizedWeight) -> Operands:
        """Each layer has its own locks, so that a reload restores them and streams share none."""
        self._config, tensors = repacked(weight, self.matmul.dtype)
        processors = torch.cuda.get_device_properties(self.device).multi_processor_count
        locks = torch.zeros(processors * _LOCKS, dtype=torch.int32, device=self.device)
        return [*(tensors[name] for name in _TENSORS), locks, *self._signs()]

    def _signs(self) -> Operands:
        signs = torch.tensor([[1], [-1]], dtype=self.matmul.dtype, device=self.device)
        return [signs] * self.has_operator

    def apply(self, x: torch.Tensor, operands: Operands, bias: torch.Tensor | None) -> torch.Tensor:
        from humming.forward import humming_forward

        codes, scales, factor, locks, *signs = operands
        out = humming_forward(
            self._config,
            _mixed(x, *signs) if signs else x,
            codes,
            scales,
            weight_scale_2=factor,
            locks=locks,
            compute_config=self._compute,
            hadamard_block_size=min(self._block, FUSED_ROTATION),
        )
        return out if bias is None else out.add_(bias)

    def _rounded(self, x: torch.Tensor, signs: Operands) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the rotated inputs as int8, and each token's scale, for another's product."""
        from humming.ops import process_input

        rounded, _, scales = process_input(
            _mixed(x, *signs) if signs else x.contiguous(),
            quant_mode="dynamic_token",
            quant_dtype="int8",
            hadamard_block_size=min(self._block, FUSED_ROTATION),
        )
        return rounded, scales

    def call_operator(
        self, x: torch.Tensor, operands: Operands, bias: torch.Tensor | None
    ) -> torch.Tensor:
        """Leave a wide block's first step to the compiler, which can fuse it with another."""
        *others, signs = operands
        mixed = _mixed(x, signs)
        return torch.ops.ext_ascend.matmul(mixed, others, bias, self.key, self.matmul.rows)

    def token_counts(self) -> Sequence[int]:
        return 1, 17, 65, 300

    def rounds_inputs(self, tokens: int) -> bool:
        return rounds_inputs(self.matmul.scheme)
