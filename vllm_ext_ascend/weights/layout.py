"""What a layout is: it reads a module from tensor headers, and converts each of its tensors.

Reading needs no torch, so that commands can check a checkpoint quickly.
"""

import enum
import functools
import math
import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, ClassVar

from vllm_ext_ascend.errors import InputError
from vllm_ext_ascend.files.shards import Header
from vllm_ext_ascend.weights.scheme import BITS, GROUPS, Scheme

if TYPE_CHECKING:
    import torch

Headers = Mapping[str, Header]
REDO = "restore the checkpoint or quantize the model again"
REQUANTIZE = "use another checkpoint, or make one with `vllm-ext-ascend quantize --scheme w4a16`"


class Role(enum.Enum):
    """What a stored tensor becomes. The first three are the fields of a `QuantizedWeight`."""

    CODES = "codes"
    SCALES = "scales"
    ZEROS = "zeros"
    FACTOR = "factor"  # One number that multiplies all the scales.
    ORDER = "order"  # The columns, listed group by group.
    NONE = "none"  # It is only checked.


@dataclass(frozen=True)
class StoredModule:
    """A quantized module, under the checkpoint's name for it. `leaves` are its tensors.

    `stored_group` is the file's group. If that leaves a short last group, the scheme has a smaller
    one that divides the columns, and scales are repeated. So are those that `block_rows` share.
    `other_inputs` names a rounding of inputs that the config asks for and no kernel here follows.
    """

    name: str
    scheme: Scheme
    rows: int
    columns: int
    scale_dtype: str
    has_bias: bool
    leaves: Mapping[str, Role] = field(hash=False)
    stored_group: int | None = None
    block_rows: int = 1
    other_inputs: str | None = None

    @property
    def reordered(self) -> bool:
        return Role.ORDER in self.leaves.values()

    def leaf(self, role: Role) -> str:
        return next(leaf for leaf, its_role in self.leaves.items() if its_role is role)

    def __str__(self) -> str:
        return f"{self.name}.{self.leaf(Role.CODES)}"

    def sharded(self, columns: int) -> "StoredModule":
        """Return it for ranks of this many columns, whose edges may cut a floating-point block."""
        if not (self.scheme.floating and self.scheme.group):
            return self
        return replace(
            self, scheme=replace(self.scheme, group=math.gcd(self.scheme.group, columns))
        )

    def fuses_with(self, other: "StoredModule") -> bool:
        kept = ("scheme", "leaves", "stored_group")
        return all(getattr(self, key) == getattr(other, key) for key in kept)


class Layout(ABC):
    """Its constructor takes the `quantization_config`, and refuses what no kernel takes."""

    method: ClassVar[str]
    # vLLM's own values of `--quantization` for it. With none, this plugin always loads it.
    stock_names: ClassVar[tuple[str, ...]] = ()
    # Whether its writers store a bias of zeros for a layer that has none.
    pads_biases: ClassVar[bool] = False
    # The dimension of a stored tensor that runs along the rows.
    output_dim: ClassVar[int] = 0
    # The chips on which the checkpoint asks to be held as rotated int8.
    int8_on: tuple[str, ...] = ()

    @abstractmethod
    def __init__(self, config: Mapping[str, Any]) -> None: ...

    @property
    def encoding(self) -> str:
        """Layouts of the same encoding decode the same tensors of a module alike."""
        return self.method

    @abstractmethod
    def marks_module(self, leaf: str, header: Header) -> bool:
        """Whether only a quantized module has such a tensor."""

    @abstractmethod
    def read_module(self, name: str, headers: Headers) -> StoredModule: ...

    @abstractmethod
    def decode(self, module: StoredModule, leaf: str, tensor: "torch.Tensor") -> "torch.Tensor":
        """Return the tensor as `QuantizedWeight` holds it, with the file's groups."""

    def expect(self, name: str, rows: int, columns: int) -> StoredModule | None:
        """Return what the config alone says of a linear layer. None is a dense one."""
        raise InputError(
            f"only its tensors' headers say how a checkpoint in {self.method} is stored; give a "
            "folder that has the weights, or the hub name"
        )

    def check(self, module: StoredModule, leaf: str, tensor: "torch.Tensor") -> None:
        """Refuse scales that no writer of floating-point codes gives."""
        role = module.leaves.get(leaf)
        if module.scheme.floating and role in (Role.SCALES, Role.FACTOR):
            least, most = self.decode(module, leaf, tensor).float().aminmax()
            if not (least >= 0 and 0 < most < math.inf):
                raise InputError(f"{module.name}.{leaf} is negative, zero or not finite; {REDO}")

    def read(self, headers: Headers) -> dict[str, StoredModule]:
        """Return the quantized modules by name, having checked each one's tensors."""
        parts = ((*name.rpartition(".")[::2], header) for name, header in headers.items())
        names = dict.fromkeys(name for name, leaf, h in parts if self.marks_module(leaf, h))
        modules = {name: self.read_module(name, headers) for name in names}
        if not modules:
            raise InputError(
                f"the checkpoint has no {self.method} tensors; make them with "
                "`vllm-ext-ascend quantize`"
            )
        for name, module in modules.items():
            if module.has_bias and (bias := headers[f"{name}.bias"]).shape != (module.rows,):
                raise InputError(
                    f"{name}.bias is {bias}, but {module} has {module.rows} rows; {REDO}"
                )
        owned = {f"{name}.{leaf}" for name, module in modules.items() for leaf in module.leaves}
        for name, header in headers.items():
            # A dense parameter would take such codes for values.
            if header.dtype.startswith("F8") and name not in owned:
                raise InputError(
                    f"{name} is {header}, but only a module's `weight` with its scales is read, "
                    f"and experts one by one; {REQUANTIZE}"
                )
        return modules

    def convert(self, module: StoredModule, leaf: str, tensor: "torch.Tensor") -> "torch.Tensor":
        """Return what a stored tensor's role calls for."""
        tensor, group = self.decode(module, leaf, tensor), module.scheme.group
        if module.leaves[leaf] is Role.SCALES and module.block_rows > 1:
            tensor = tensor.repeat_interleave(module.block_rows, dim=0)[: module.rows]
        if module.leaves[leaf] in (Role.SCALES, Role.ZEROS) and group and module.stored_group:
            tensor = tensor.repeat_interleave(module.stored_group // group, dim=1)
            return tensor[:, : module.columns // group]
        return tensor


def check_scheme(source: str, bits: object, group: object) -> None:
    """`source` names the part of the config that gives them."""
    if type(bits) is not int or bits not in BITS:
        raise InputError(f"{source} has {bits!r} bits, but kernels take 4 or 8; {REQUANTIZE}")
    if group is not None and (type(group) is not int or group <= 0 or group % GROUPS[0]):
        raise InputError(
            f"{source} has groups of {group!r}, but kernels take multiples of 16 or one scale a "
            f"row; {REQUANTIZE}"
        )


def fitted_scheme(name: str, bits: int, group: int | None, zeros: bool, columns: int) -> Scheme:
    if group is None or group >= columns:
        return Scheme(bits, None, zeros)
    if (common := math.gcd(group, columns, GROUPS[-1])) not in GROUPS:
        raise InputError(
            f"{name} has {columns} columns in groups of {group}, and no kernel takes a last group "
            f"of {columns % group}; quantize the model again with that layer left dense"
        )
    return Scheme(bits, common, zeros)


def expected_integers(
    name: str, rows: int, columns: int, bits: int, group: int | None, zeros: bool
) -> StoredModule | None:
    """For `Layout.expect`. Writers leave a layer dense if their groups do not fit it."""
    if group and group < columns and math.gcd(group, columns, GROUPS[-1]) not in GROUPS:
        return None
    scheme = fitted_scheme(name, bits, group, zeros, columns)
    leaves = {"weight": Role.CODES, "weight_scale": Role.SCALES}
    return StoredModule(name, scheme, rows, columns, "F16", False, leaves, group)


def is_listed(name: str, entries: Iterable[str] | None) -> bool:
    """Whether a list of modules to leave dense has a part of this name, or a wildcard for it."""
    return bool(entries and _listed(tuple(entries or ())).search(f".{name}."))


@functools.cache
def _listed(entries: tuple[str, ...]) -> re.Pattern[str]:
    escaped = (re.escape(entry.strip(".")).replace(r"\*", ".*") for entry in entries)
    return re.compile(rf"\.({'|'.join(escaped)})\.")


def need(
    headers: Headers, name: str, dtypes: Collection[str], *shapes: tuple[int, ...], why: str = ""
) -> Header:
    """Return a tensor's header. It must have one of `shapes`, or be a matrix if none is given."""
    if (header := headers.get(name)) is None:
        raise InputError(f"{name} is missing; {REDO}")
    fits = header.shape in shapes if shapes else len(header.shape) == 2 and all(header.shape)
    if header.dtype not in dtypes or not fits:
        wanted = f"{' or '.join(dtypes)} {shapes[0] if shapes else 'in two dimensions'}"
        raise InputError(f"{name} is {header}, but {why or 'its layout'} needs {wanted}; {REDO}")
    return header


def unused(name: str, headers: Headers) -> dict[str, Role]:
    """Return a module's leaves for rounding inputs by fixed scales. Kernels find their own."""
    leaves = ("input_scale", "input_global_scale", "input_zero_point", "activation_scale")
    return {leaf: Role.NONE for leaf in leaves if f"{name}.{leaf}" in headers}


def column_order(module: StoredModule, leaf: str, groups: "torch.Tensor") -> "torch.Tensor":
    """Return the columns in the order of their groups, given each column's group."""
    import torch

    ranked, order = groups.long().sort(stable=True)
    plain = torch.arange(len(groups), device=groups.device) // (module.stored_group or len(groups))
    if not torch.equal(ranked, plain):
        raise InputError(f"{module.name}.{leaf} does not give each group its columns; {REDO}")
    if not module.reordered and not torch.equal(groups.long(), plain):
        raise InputError(
            f"{module.name}.{leaf} reorders columns, but quantization_config does not say so; "
            "set its desc_act to true"
        )
    return order.int()
