"""How a weight is quantized. It needs no torch, so that commands can check a model quickly."""

from dataclasses import dataclass

BITS = (4, 8)
GROUPS = (16, 32, 64, 128)


@dataclass(frozen=True)
class Scheme:
    """`group` is the number of columns that share a scale, or None for one scale a row.

    Integer schemes have any of `BITS` and `GROUPS`, and a group divides the columns. FP8 has 8
    bits, no groups and no zero points.
    """

    bits: int
    group: int | None = None
    zero_points: bool = False
    fp8: bool = False

    def __str__(self) -> str:
        codes = "FP8" if self.fp8 else f"int{self.bits}"
        scales = f"g{self.group}" if self.group else "per channel"
        return f"{codes} {scales}{' with zero points' * self.zero_points}"

    def groups(self, columns: int) -> int:
        return columns // self.group if self.group else 1


FP8 = Scheme(8, fp8=True)
INT8 = Scheme(8)
