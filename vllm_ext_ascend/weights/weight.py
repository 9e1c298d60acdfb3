"""A quantized matrix as a value. Every layout converts to it, and every kernel starts from it."""

from dataclasses import dataclass, replace

import torch
from torch.nn import functional

from vllm_ext_ascend.weights.packing import codes_of_values, nibble_values, unpack_nibbles
from vllm_ext_ascend.weights.rotation import rotate
from vllm_ext_ascend.weights.scheme import Scheme


@dataclass(frozen=True, eq=False)
class QuantizedWeight:
    """A matrix of N rows and K columns, whose values are `(code - zero) * scale`.

    | Field | Tensor |
    |---|---|
    | `codes`, int4 | uint8 (N, K/2): two's complement, the even column in the low nibble |
    | `codes`, int8 | int8 (N, K) |
    | `codes`, FP8 | uint8 (N, K): the bytes of float8_e4m3fn, for which most NPUs have no type |
    | `codes`, FP4 | uint8 (N, K/2): e2m1 with its sign on top, the even column in the low nibble |
    | `scales` | BF16, fp16 or fp32 (N, groups), of any sign; one group is one scale a row |
    | `zeros` | int8 (N, groups), signed like the codes, if the scheme has zero points |

    If the scheme has a rotation, those values are for rotated inputs.
    """

    scheme: Scheme
    codes: torch.Tensor
    scales: torch.Tensor
    zeros: torch.Tensor | None = None

    @property
    def rows(self) -> int:
        return self.codes.shape[-2]

    @property
    def columns(self) -> int:
        return self.codes.shape[-1] * 8 // self.scheme.bits

    def __getitem__(self, rows: int | slice | torch.Tensor) -> "QuantizedWeight":
        """Index the first dimension: rows, or experts where they are stacked in front of them."""
        zeros = None if self.zeros is None else self.zeros[rows]
        return QuantizedWeight(self.scheme, self.codes[rows], self.scales[rows], zeros)

    def flatten(self, end_dim: int) -> "QuantizedWeight":
        """With -2, return stacked experts as one matrix. It is a view if they are contiguous."""
        zeros = None if self.zeros is None else self.zeros.flatten(0, end_dim)
        codes, scales = self.codes.flatten(0, end_dim), self.scales.flatten(0, end_dim)
        return QuantizedWeight(self.scheme, codes, scales, zeros)

    def to(self, device: torch.device | str, copy: bool = False) -> "QuantizedWeight":
        zeros = None if self.zeros is None else self.zeros.to(device, copy=copy)
        codes, scales = (tensor.to(device, copy=copy) for tensor in (self.codes, self.scales))
        return QuantizedWeight(self.scheme, codes, scales, zeros)

    def under(self, scheme: Scheme) -> "QuantizedWeight":
        """Return the same tensors, for other inputs."""
        return replace(self, scheme=scheme)

    def code_values(self) -> torch.Tensor:
        """Return one number a weight: int8 for integer codes, and float32 for floating ones."""
        if self.scheme.floating:
            return (decode_e4m3 if self.scheme.fp8 else decode_e2m1)(self.codes)
        return unpack_nibbles(self.codes) if self.scheme.bits == 4 else self.codes

    def dequantize(self) -> torch.Tensor:
        """Return the matrix in float32, for inputs that are not rotated."""
        scheme = self.scheme
        int4 = scheme.bits == 4 and not scheme.floating
        values = nibble_values(self.codes) if int4 else self.code_values()
        values = values.float().unflatten(-1, (self.scales.shape[-1], -1))
        if self.zeros is not None:
            values = values - self.zeros.float().unsqueeze(-1)
        values = (values * widen(self.scales).unsqueeze(-1)).flatten(-2)
        return rotate(values, scheme.rotation, scheme.signs) if scheme.rotation else values

    def lookup(self, ids: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        """Return the rows that `ids` name, of a table with no zero points."""
        # Gathered as float16 bits, for the same reason as in `widen`.
        scales = functional.embedding(ids, self.scales.view(torch.float16)).view(self.scales.dtype)
        rows = QuantizedWeight(self.scheme, functional.embedding(ids, self.codes), scales)
        return rows.dequantize().to(dtype)

    def with_columns(self, order: torch.Tensor, groups: slice) -> "QuantizedWeight":
        """Take the codes of the columns in `order`, which are those of `groups`."""
        codes = codes_of_values(self.code_values().index_select(-1, order), self.scheme.bits)
        zeros = None if self.zeros is None else self.zeros[..., groups].contiguous()
        return QuantizedWeight(self.scheme, codes, self.scales[..., groups].contiguous(), zeros)


def widen(scales: torch.Tensor) -> torch.Tensor:
    """Return scales as float32, with no BF16 operation: the Ascend 310P has none."""
    if scales.dtype != torch.bfloat16:
        return scales.float()
    # Its AI cores cast int16 to float32 alone.
    return (scales.view(torch.int16).float().to(torch.int32) * 2**16).view(torch.float32)


def decode_e4m3(codes: torch.Tensor) -> torch.Tensor:
    """Return the float32 values of e4m3 bytes, with no float8 operation."""
    signed = codes.view(torch.int8)
    # Moved into a float32, the exponent needs its bias raised from 7 to 127.
    bits = signed.to(torch.int32).bitwise_and_(0x7F).mul_(2**20).add_(120 * 2**23)
    normal = bits.view(torch.float32)
    # Below 2⁻⁶ a code has no leading one, and twice the step.
    return torch.minimum(normal, (normal * 2).sub_(2**-6)).mul_(signed.float().sign_())


def decode_e2m1(packed: torch.Tensor) -> torch.Tensor:
    """Return the float32 values of FP4 nibbles: 0 to 2 in halves, then 3, 4 and 6."""
    code = nibble_values(packed).float()  # Two's complement, so the sign is already on top.
    negative = (code / 8).floor_()  # -1 or 0.
    magnitude = code.sub_(negative, alpha=8)
    value = torch.maximum(magnitude / 2, torch.maximum(magnitude - 2, (magnitude - 4).mul_(2)))
    return value.mul_(negative.mul_(2).add_(1))
