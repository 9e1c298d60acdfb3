"""What the vendor's matmul operators ask of their operands."""

import sys
from collections.abc import Sequence
from typing import ClassVar

import torch

from vllm_ext_ascend.kernels.base import HALVES, LINEARS, Limits, Matmul
from vllm_ext_ascend.kernels.blocks import BlockedKernel
from vllm_ext_ascend.weights.packing import pack_nibbles
from vllm_ext_ascend.weights.weight import QuantizedWeight, widen

LONGEST = 65535  # The most rows or columns that they take before the 950.
_NZ = 29


class VendorKernel(BlockedKernel):
    most_rows = LONGEST
    slack = 0.01  # The MSD templates split x into a few short integers.
    layers: ClassVar[Sequence[str]] = (LINEARS,)
    dtypes = HALVES

    @classmethod
    def limits(cls, matmul: Matmul, experts: bool) -> Limits:
        yield matmul.columns > LONGEST, f"matrix of over {LONGEST} columns"
        yield experts and matmul.rows > LONGEST // 64 * 64, "experts of so many rows"


def words(packed: torch.Tensor) -> torch.Tensor:
    """Return packed nibbles as int32, at the start of a storage.

    CANN does not scale the storage offset when it relabels int32 as int4, so it would read a view
    of later rows from the wrong place, and raise nothing.
    """
    whole = packed.is_contiguous() and packed.untyped_storage().nbytes() == packed.nbytes
    return (packed if whole else packed.clone(memory_format=torch.contiguous_format)).view(
        torch.int32
    )


def transposed_codes(values: torch.Tensor, bits: int) -> torch.Tensor:
    """Lay (N, K) codes out as (K, N), with int4 packed along N."""
    return words(pack_nibbles(values.T)) if bits == 4 else values.T.contiguous()


def in_nz(codes: torch.Tensor) -> torch.Tensor:
    """Return int8 codes in NZ, the tiled format that the cube cores read without converting it."""
    if "vllm_ascend.worker.worker" in sys.modules:  # There the user's `weight_nz_mode` decides.
        return sys.modules["vllm_ascend.utils"].maybe_trans_nz(codes)
    import torch_npu

    return codes if 1 in codes.shape[-2:] else torch_npu.npu_format_cast(codes, _NZ)


def factors(weight: QuantizedWeight, dtype: torch.dtype) -> list[torch.Tensor]:
    """Return (N, groups) scales, then offsets if there are zero points. An offset is added."""
    scales = weight.scales if weight.scales.dtype == dtype else widen(weight.scales).to(dtype)
    return [scales] if weight.zeros is None else [scales, -weight.zeros.to(dtype)]


def padded(weight: QuantizedWeight, multiple: int) -> QuantizedWeight:
    """Repeat the last row up to a multiple. `trimmed` drops those outputs."""
    if not weight.rows % multiple:
        return weight
    rows = torch.arange(weight.rows + -weight.rows % multiple, device=weight.codes.device)
    return weight[rows.clamp(max=weight.rows - 1)]


def trimmed(out: torch.Tensor, rows: int) -> torch.Tensor:
    return out if out.shape[-1] == rows else out[..., :rows].contiguous()


def vendor_bias(bias: torch.Tensor | None, rows: int = 0) -> torch.Tensor | None:
    """Return a bias of at least `rows` entries. BF16 inputs need it in float32."""
    if bias is None:
        return None
    if len(bias) < rows:
        bias = torch.nn.functional.pad(bias, (0, rows - len(bias)))
    return bias.float() if bias.dtype == torch.bfloat16 else bias
