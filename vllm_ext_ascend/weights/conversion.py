"""Decode a stored weight, or round it to int8 or int4 as it loads, on the device that holds it."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import torch

from vllm_ext_ascend.weights.layout import Role, StoredModule
from vllm_ext_ascend.weights.packing import codes_of_values
from vllm_ext_ascend.weights.rotation import counter_rotate
from vllm_ext_ascend.weights.scheme import Inputs, Scheme
from vllm_ext_ascend.weights.weight import QuantizedWeight, widen

# Weights at a time. On a CPU their float32 copies fit the cache. A device is bound by the number of
# operators instead, and its pieces add under 200 MiB to its peak.
_AT_ONCE_ON_A_CPU, _AT_ONCE_ON_A_DEVICE = 2**19, 2**23
# The step of 16 levels that loses least on a Gaussian, as a share of its standard deviation.
_GAUSSIAN_STEP = 0.339
# Codes, and the scales as they are stored, both in float32.
_Rounded = tuple[torch.Tensor, torch.Tensor]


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
    integers = scheme.rotation or scheme.inputs is Inputs.INT8
    return torch.float32 if integers and dtype != torch.bfloat16 else dtype


def converted(
    source: QuantizedWeight | torch.Tensor, scheme: Scheme, dtype: torch.dtype
) -> QuantizedWeight:
    """Return a matrix, or a stack of them, in a `scheme` with one scale a row, for `dtype`."""
    if isinstance(source, torch.Tensor):
        (*outer, columns), device = source.shape, source.device
    elif replace(source.scheme, inputs=scheme.inputs) == scheme:
        return source.under(scheme)
    else:
        outer, columns, device = [*source.codes.shape[:-1]], source.columns, source.codes.device
    width, kind = (columns, torch.int8) if scheme.bits == 8 else (columns // 2, torch.uint8)
    codes = torch.empty(*outer, width, dtype=kind, device=device)
    scales = torch.empty(*outer, 1, dtype=scale_dtype(scheme, dtype), device=device)
    target = QuantizedWeight(scheme, codes, scales)
    convert_into(target, source)
    return target


def convert_into(target: QuantizedWeight, source: QuantizedWeight | torch.Tensor) -> None:
    """A dense `source` may be on the host. It goes to the device a few rows at a time."""
    pieces = _pieces(target)
    target, source = target.flatten(end_dim=-2), source.flatten(end_dim=-2)
    for rows in pieces:
        part = target[rows]
        codes, scales = _rounded(source[rows], part)
        part.codes.copy_(codes_of_values(codes, target.scheme.bits))
        part.scales.copy_(scales)


def row_norms(weight: QuantizedWeight) -> torch.Tensor:
    """Return each row's length on the host, up to a rotation's gain."""
    flat = weight.flatten(end_dim=-2).under(weight.scheme.unrotated)
    norms = [flat[rows].dequantize().norm(dim=1) for rows in _pieces(weight)]
    return torch.cat(norms).cpu().view(weight.codes.shape[:-1])


def dense_rows(source: QuantizedWeight | torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    """Return a few of a matrix's rows, in float32 on the host."""
    if isinstance(source, torch.Tensor):
        return source[rows.to(source.device)].cpu().float()
    return source.to("cpu")[rows].dequantize()


def dense_columns(source: QuantizedWeight | torch.Tensor, columns: torch.Tensor) -> torch.Tensor:
    """Return a few of a matrix's columns, in float32 on the host."""
    if isinstance(source, torch.Tensor):
        return source[:, columns.to(source.device)].cpu().float()
    columns = columns.to(source.codes.device)
    return torch.cat([source[rows].dequantize()[:, columns] for rows in _pieces(source)]).cpu()


def _pieces(weight: QuantizedWeight) -> Iterator[slice]:
    """Rows, counted through a stack. A piece spans experts only within an eighth of the stack."""
    at_once = _AT_ONCE_ON_A_CPU if weight.codes.is_cpu else _AT_ONCE_ON_A_DEVICE
    rows = weight.codes.shape[:-1].numel()
    step = min(max(at_once // weight.columns, 1), max(weight.rows, rows // 8))
    return (slice(start, start + step) for start in range(0, rows, step))


def _rounded(source: QuantizedWeight | torch.Tensor, target: QuantizedWeight) -> _Rounded:
    block, dtype = target.scheme.rotation, target.scales.dtype
    if isinstance(source, torch.Tensor):
        dense, own = widen(source.to(target.codes.device)), None
    else:
        fp8_rows = source.scheme.fp8 and not source.scheme.group and not block
        dense, own = source.dequantize(), source.scales if fp8_rows else None
    if block:
        dense = counter_rotate(dense, block, target.scheme.signs)
    peak = dense.abs().amax(1, keepdim=True)
    if target.scheme.bits == 4:
        # A rotated row is nearly Gaussian, unless one of its blocks outweighs the others.
        steps = _GAUSSIAN_STEP * dense.square().mean(1, keepdim=True).sqrt(), peak / 7
        return _closer(dense, *(_round_to_int4(dense, step, dtype) for step in steps))
    finest = peak / 127
    plain = _round_to_int8(dense, finest, dtype)
    if own is None:
        return plain
    # FP8's own scale times a power of two is coarser, but exact from 8 steps up.
    own = widen(own).abs().clamp(torch.finfo(torch.float32).tiny)
    aligned = _round_to_int8(dense, own * (finest / own).log2().ceil().exp2(), dtype)
    return _closer(dense, plain, aligned)


def _closer(dense: torch.Tensor, first: _Rounded, second: _Rounded) -> _Rounded:
    """Take each row from whichever is closer to it."""
    errors = [(c * s - dense).square_().sum(1, keepdim=True) for c, s in (first, second)]
    better = errors[1] < errors[0]
    return second[0].where(better, first[0]), second[1].where(better, first[1])


def _round_to_int8(dense: torch.Tensor, scales: torch.Tensor, dtype: torch.dtype) -> _Rounded:
    scales = _as_stored(scales, dtype)
    return (dense / scales).round_().clamp_(-127, 127), scales


def _round_to_int4(dense: torch.Tensor, steps: torch.Tensor, dtype: torch.dtype) -> _Rounded:
    """The scales are fitted to the codes by least squares."""
    codes = (dense / _as_stored(steps, dtype)).round_().clamp_(-8, 7)
    fitted = (codes * dense).sum(1, keepdim=True) / codes.square().sum(1, keepdim=True).clamp(1)
    return codes, _as_stored(fitted, dtype)


def _as_stored(scales: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """A scale that float16 holds as a subnormal would lose its precision, or become zero."""
    return scales.clamp(torch.finfo(dtype).tiny).to(dtype).float()
