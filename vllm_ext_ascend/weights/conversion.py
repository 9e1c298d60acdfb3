"""Decode a stored weight, or round it to int8 as it loads, on whichever device holds it."""

from collections.abc import Mapping

import torch

from vllm_ext_ascend.weights.layout import Role, StoredModule
from vllm_ext_ascend.weights.rotation import counter_rotate
from vllm_ext_ascend.weights.scheme import Scheme
from vllm_ext_ascend.weights.weight import QuantizedWeight, widen

# Weights at a time. Their float32 copies fit a CPU's cache, and add nothing to a device's peak.
_AT_ONCE = 2**19


def decoded(module: StoredModule, leaves: Mapping[str, torch.Tensor]) -> torch.Tensor:
    """Return a module's float32 matrix, given its tensors as its layout converts them."""
    tensors = {module.leaves[leaf]: tensor for leaf, tensor in leaves.items()}
    codes, scales = tensors[Role.CODES], tensors[Role.SCALES]
    if Role.FACTOR in tensors:
        scales = scales.float() * tensors[Role.FACTOR]
    weight = QuantizedWeight(module.scheme, codes, scales, tensors.get(Role.ZEROS))
    if (order := tensors.get(Role.ORDER)) is None:
        return weight.dequantize()
    return weight.with_columns(order, slice(None)).dequantize()[:, order.argsort()]


def scale_dtype(scheme: Scheme, dtype: torch.dtype) -> torch.dtype:
    """Return the one that kernels take, so that no scale is rounded after its codes are chosen."""
    return torch.float32 if scheme.rotation and dtype != torch.bfloat16 else dtype


def converted(
    source: QuantizedWeight | torch.Tensor, scheme: Scheme, dtype: torch.dtype
) -> QuantizedWeight:
    """Return a matrix, or a stack of them, in an int8 `scheme` for inputs of `dtype`."""
    if isinstance(source, torch.Tensor):
        (*outer, columns), device = source.shape, source.device
    elif source.scheme.weights == scheme.weights and source.scheme.rotation == scheme.rotation:
        return source.under(scheme)
    else:
        outer, columns, device = [*source.codes.shape[:-1]], source.columns, source.codes.device
    codes = torch.empty(*outer, columns, dtype=torch.int8, device=device)
    scales = torch.empty(*outer, 1, dtype=scale_dtype(scheme, dtype), device=device)
    target = QuantizedWeight(scheme, codes, scales)
    convert_into(target, source)
    return target


def convert_into(target: QuantizedWeight, source: QuantizedWeight | torch.Tensor) -> None:
    """A dense `source` may be on the host. It goes to the device a few rows at a time."""
    if target.codes.ndim == 3:
        for expert in range(len(target.codes)):
            convert_into(target[expert], source[expert])
        return
    step = max(_AT_ONCE // target.columns, 1)
    for start in range(0, target.rows, step):
        part = target[start : start + step]
        codes, scales = _rounded(source[start : start + step], part)
        part.codes.copy_(codes)
        part.scales.copy_(scales)


def _rounded(
    source: QuantizedWeight | torch.Tensor, target: QuantizedWeight
) -> tuple[torch.Tensor, torch.Tensor]:
    block, dtype = target.scheme.rotation, target.scales.dtype
    if isinstance(source, torch.Tensor):
        dense, own = widen(source.to(target.codes.device)), None
    else:
        fp8_rows = source.scheme.fp8 and not source.scheme.group and not block
        dense, own = source.dequantize(), source.scales if fp8_rows else None
    if block:
        dense = counter_rotate(dense, block)
    finest = dense.abs().amax(1, keepdim=True) / 127
    codes, scales = _round_rows(dense, finest, dtype)
    if own is None:
        return codes, scales
    # FP8's own scale times a power of two is coarser, but exact from 8 steps up.
    own = widen(own).abs().clamp(torch.finfo(torch.float32).tiny)
    aligned = _round_rows(dense, own * (finest / own).log2().ceil().exp2(), dtype)
    plain_error, aligned_error = (
        (its_codes * its_scales - dense).square_().sum(1, keepdim=True)
        for its_codes, its_scales in ((codes, scales), aligned)
    )
    better = aligned_error < plain_error
    return aligned[0].where(better, codes), aligned[1].where(better, scales)


def _round_rows(
    dense: torch.Tensor, scales: torch.Tensor, dtype: torch.dtype
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return int8's codes and the scales as stored, both in float32."""
    # A scale that float16 holds as a subnormal would lose its precision, or become zero.
    scales = scales.clamp(torch.finfo(dtype).tiny).to(dtype).float()
    return (dense / scales).round_().clamp_(-127, 127), scales
