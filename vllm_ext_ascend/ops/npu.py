"""Products and norms on Ascend's own operators.

This is the only module that imports `torch_npu`, and it does so only when called. Nothing here
waits for the device, copies from the host or keeps a tensor, so ACL graphs and sleep mode work.
"""

import functools

import torch
from torch.nn import functional

from vllm_ext_ascend.constants import GROUP_SIZE
from vllm_ext_ascend.ops.formats import INT8_GROUP, Form
from vllm_ext_ascend.ops.reference import unpack_int4, widen
from vllm_ext_ascend.ops.routes import HALVES, MANY, SCRATCH_WEIGHTS, Route

_SOC_VERSIONS = {
    "310P": range(200, 206),
    "A2": range(220, 226),
    "A3": range(250, 257),
    "950": range(260, 261),
}
# The most rows or columns that the fused product takes before the 950.
_LONGEST = 65535
# An estimate of where twice the arithmetic costs more than writing the matrix out.
_EXPAND_FROM = 257


def chip() -> str:
    import torch_npu

    version = torch_npu.npu.get_soc_version()
    for name, versions in _SOC_VERSIONS.items():
        if version in versions:
            return name
    raise RuntimeError(f"SoC version {version} is none of {', '.join(_SOC_VERSIONS)}")


def routes(device: torch.device) -> list[Route]:
    name = chip()
    expanded = functools.partial(
        Route, dtypes=(torch.float16,) if name == "310P" else HALVES, most_weights=SCRATCH_WEIGHTS
    )
    unpacked = expanded(Form.INT4, "unpacked", _unpacked_int4)
    shifted = expanded(Form.FP8, "shifted", _shifted_fp8)
    if name == "310P":
        return [unpacked, shifted]
    fused = functools.partial(Route, most_rows=MANY if name == "950" else _LONGEST)
    grouped = [
        fused(Form.INT4, "paired", _paired_int4, range(1, _EXPAND_FROM), fits=_fits_pairs),
        fused(Form.INT8, "fused", _fused_int8, fits=_fits_int8),
    ]
    if name == "950":
        return [*grouped, unpacked, fused(Form.FP8, "fused", _fused_fp8)]
    return [*grouped, expanded(Form.INT4, "anti-quant", _anti_quant_int4), shifted]


def _fits_pairs(rows: int, columns: int) -> bool:
    # The documents want a packed axis to be a multiple of 8, and are unclear on which one.
    return columns % 32 == 0 and 32 < columns <= _LONGEST and rows % 8 == 0


def _fits_int8(rows: int, columns: int) -> bool:
    # A block of the rows of a transposed matrix would be strided.
    return INT8_GROUP < columns <= _LONGEST and 1 < rows <= _LONGEST


def _grouped(
    x: torch.Tensor,
    weight: torch.Tensor,
    scale: torch.Tensor,
    bias: torch.Tensor | None,
    group: int,
) -> torch.Tensor:
    import torch_npu

    if bias is not None and x.dtype == torch.bfloat16:
        bias = bias.float()
    return torch_npu.npu_weight_quant_batchmatmul(
        x, weight.T, scale.T, bias=bias, antiquant_group_size=group
    )


def _paired_int4(
    x: torch.Tensor, weight: torch.Tensor, scale: torch.Tensor, bias: torch.Tensor | None
) -> torch.Tensor:
    """No chip takes groups of 16, so multiply twice with groups of 32, on the same weights.

    The first product has the even groups' scales, and zeros in x under the odd groups; the second
    is the converse. Our bytes, read as int32, are already in the vendor's packed order.
    """
    keep = torch.eye(2, dtype=x.dtype, device=x.device).view(2, 1, 2, 1)
    halves = (x.view(1, -1, 2, GROUP_SIZE) * keep).view(2, *x.shape)
    scales = scale.to(x.dtype).view(len(scale), -1, 2).permute(2, 0, 1).contiguous()
    words = weight.view(torch.int32)
    even = _grouped(halves[0], words, scales[0], bias, 2 * GROUP_SIZE)
    return even.add_(_grouped(halves[1], words, scales[1], None, 2 * GROUP_SIZE))


def _anti_quant_int4(
    x: torch.Tensor, weight: torch.Tensor, scale: torch.Tensor, bias: torch.Tensor | None
) -> torch.Tensor:
    import torch_npu

    one = torch.ones(1, dtype=torch.float32, device=x.device)
    dense = torch_npu.npu_anti_quant(weight.view(torch.int32), one, dst_dtype=x.dtype)
    dense.view(*scale.shape, GROUP_SIZE).mul_(scale.to(x.dtype).unsqueeze(-1))
    return functional.linear(x, dense, bias)


def _unpacked_int4(
    x: torch.Tensor, weight: torch.Tensor, scale: torch.Tensor, bias: torch.Tensor | None
) -> torch.Tensor:
    codes = unpack_int4(weight).to(x.dtype).mul_(1 / 16)
    dense = codes.mul_(_scale_for(x, scale).to(x.dtype).unsqueeze(-1))
    return functional.linear(x, dense.flatten(1), bias)


def _shifted_fp8(
    x: torch.Tensor, weight: torch.Tensor, scale: torch.Tensor, bias: torch.Tensor | None
) -> torch.Tensor:
    """A code's bits, moved into a float16, are its value over 256.

    Small codes become subnormal. The check at load finds a chip that flushes those to zero.
    """
    bits = weight.view(torch.int8).to(torch.int16).mul_(128).bitwise_and_(~0x407F)
    factor = (_scale_for(x, scale) * 256).to(x.dtype)
    return functional.linear(x, bits.view(torch.float16).to(x.dtype).mul_(factor), bias)


def _scale_for(x: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    return scale if x.dtype == scale.dtype else widen(scale)


def _fused_fp8(
    x: torch.Tensor, weight: torch.Tensor, scale: torch.Tensor, bias: torch.Tensor | None
) -> torch.Tensor:
    import torch_npu

    codes = weight.view(torch.float8_e4m3fn).T
    return torch_npu.npu_weight_quant_batchmatmul(x, codes, scale.to(x.dtype).view(-1), bias=bias)


def _fused_int8(
    x: torch.Tensor, weight: torch.Tensor, scale: torch.Tensor, bias: torch.Tensor | None
) -> torch.Tensor:
    return _grouped(x, weight, scale, bias, INT8_GROUP)


def rms_norm(x: torch.Tensor, gamma: torch.Tensor, eps: float) -> torch.Tensor:
    """Return `x / rms(x) * gamma`. `x` has two or more dimensions, and `gamma` its dtype."""
    import torch_npu

    return torch_npu.npu_rms_norm(x, gamma, eps)[0]


def add_rms_norm(
    x: torch.Tensor, residual: torch.Tensor, gamma: torch.Tensor, eps: float
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the `rms_norm` of `x + residual`, and that sum."""
    import torch_npu

    y, _, total = torch_npu.npu_add_rms_norm(x, residual, gamma, eps)
    return y, total
