"""How a layer is quantized. It needs no torch, so that commands can check a model quickly."""

import enum
from dataclasses import dataclass, replace

BITS = (4, 8)
GROUPS = (16, 32, 64, 128)
ROTATIONS = (16, 32, 64, 128, 256, 512, 1024)
# For these the matrix is orthonormal, as compressed-tensors defines it, and exact in 16 bits too.
STORED_ROTATIONS = (16, 64, 256, 1024)
# Each of Ascend's cores reads the whole matrix for each call: 1 µs for this block, 24 µs for 1,024.
ASCEND_ROTATION = 256


class Inputs(enum.Enum):
    """Whether a kernel may round a layer's inputs. An exact result is always acceptable."""

    FLOAT = "float"
    INT8_IF_FASTER = "int8 where faster"  # The `activations` setting.
    INT8 = "int8"


@dataclass(frozen=True)
class Scheme:
    """A layer's weights, its inputs, and the rotation of both.

    `group` is the number of columns that share a scale, and divides the columns. None is one scale
    a row. Integer codes have any of `BITS` and `GROUPS`. `floating` codes are FP8 (e4m3) or FP4
    (e2m1), in groups of any size and with no zero points. `rotation` is one of `ROTATIONS`: the
    width of the blocks in which inputs are rotated before they meet the codes. `signs` is the seed
    of that matrix's signs, or 0 for none.
    """

    bits: int
    group: int | None = None
    zero_points: bool = False
    floating: bool = False
    inputs: Inputs = Inputs.FLOAT
    rotation: int | None = None
    signs: int = 0

    def __str__(self) -> str:
        codes = f"{'FP' if self.floating else 'int'}{self.bits}"
        scales = f"g{self.group}" if self.group else "per channel"
        parts = [f"{codes} {scales}{' with zero points' * self.zero_points}"]
        if self.inputs is not Inputs.FLOAT:
            parts.append(self.inputs.value.replace("int8", "int8 inputs"))
        if self.rotation:
            parts.append(f"rotated in blocks of {self.rotation}{' with signs' * bool(self.signs)}")
        return ", ".join(parts)

    @property
    def fp8(self) -> bool:
        return self.floating and self.bits == 8

    @property
    def weights(self) -> "Scheme":
        """The codes and scales alone."""
        return replace(self.unrotated, inputs=Inputs.FLOAT)

    @property
    def unrotated(self) -> "Scheme":
        return replace(self, rotation=None, signs=0)

    def groups(self, columns: int) -> int:
        return columns // self.group if self.group else 1


FP8 = Scheme(8, floating=True)
INT8 = Scheme(8)
W8A8 = Scheme(8, inputs=Inputs.INT8)
W4A8 = Scheme(4, inputs=Inputs.INT8)


def rotated(scheme: Scheme, rows: int, columns: int, widest: int | None = None) -> Scheme:
    """Return a scheme with the rotation that suits one rank's share of a layer.

    A wider block spreads an outlier further. It costs its width in 16-bit multiply-adds for each
    input, where the layer costs `rows` in 8 bits, so a narrow layer gets a narrow block, unless
    `widest` is given. Columns that no block divides keep exact inputs, since outliers spoil
    unrotated int8 ones.
    """
    widest = widest or max(rows // 4, 128)
    fitting = [block for block in ROTATIONS if block <= widest and not columns % block]
    return replace(scheme, rotation=fitting[-1]) if fitting else scheme.weights


def rotated_for_ascend(scheme: Scheme, columns: int) -> Scheme:
    """Ascend multiplies by the matrix itself, so there its signs cost nothing."""
    scheme = rotated(scheme, 0, columns, ASCEND_ROTATION)
    return replace(scheme, signs=1) if scheme.rotation else scheme


def stored_rotation(scheme: Scheme, rows: int, columns: int, divided: bool = False) -> Scheme:
    """Return a scheme with the rotation that suits a file. The columns are a multiple of 16.

    If tensor parallelism may leave them `divided`, a block must not straddle two ranks. It allows
    for 2, 4 or 8 of them, by the model's width, unless that leaves a block below 64.
    """
    ranks = 1 if not divided else 8 if rows > 2048 else 4 if rows > 1024 else 2
    fitting = [b for b in STORED_ROTATIONS if b <= ASCEND_ROTATION and not columns % b]
    return replace(
        scheme, rotation=[b for b in fitting if b <= 64 or not columns % (b * ranks)][-1]
    )
