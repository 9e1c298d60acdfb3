"""Charge each operator that the NPU's test double receives for its call, bytes and arithmetic.

The kernels are called on meta tensors, so a layer of any size takes no memory.
"""

import functools
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.support import npu_double
from tests.support.ascend.operators import int8_attention  # noqa: F401  It adds `npu_quantize`.
from vllm_ext_ascend.kernels import Matmul, ascend
from vllm_ext_ascend.kernels.ascend.expert_layer import ExpertLayer, as_first
from vllm_ext_ascend.kernels.ascend.int8_cache import Coding
from vllm_ext_ascend.kernels.ascend.operands import in_nz
from vllm_ext_ascend.kernels.base import Operands
from vllm_ext_ascend.kernels.rotating import fitted, shared_rotation
from vllm_ext_ascend.weights.scheme import INT8, Scheme
from vllm_ext_ascend.weights.weight import QuantizedWeight

_BYTE = 1 / 1.2e6  # A dense matmul of one token reads 524 MB in 439 µs.
# Microseconds for each thing counted. Those not fitted are from the lab's int4_cube_lab/REPORT.md.
PRICES = {
    "calls": 12.0,  # Its smallest kernel.
    "weight bytes": _BYTE,
    "activation bytes": _BYTE,
    "sum bytes": 0.3 * _BYTE,  # Fitted. Partial sums, written to a workspace and read back.
    "expanded bytes": 0.65 * _BYTE,  # Fitted. A weight that takes that way in 16 bits.
    "16-bit multiply-adds": 2 / 219e6,  # torch.mm at 8192³ gives 219 TFLOPS.
    "int8 multiply-adds": 2 / 405e6,  # npu_quant_matmul there gives 405.
    # One core reads a rotation's whole matrix: 24 µs for a block of 1,024, in Huawei's simulator.
    "rotation bytes": 24 / 2**21,
}
META, DTYPE = torch.device("meta"), torch.bfloat16
# Cube cores rotate some tokens while vector cores round others, and keep up as far as this block.
_HIDDEN_BLOCK = 256
_GROUPED = ("npu_grouped_matmul", "npu_grouped_matmul_swiglu_quant")
_MATMULS = (*_GROUPED, "mm", "npu_quant_matmul", "npu_weight_quant_batchmatmul")
_EXPANDING = ("custom", "grouped antiquant", "grouped w4a8 as int8")


class Linear(NamedTuple):
    name: str
    rows: int
    columns: int


class Experts(NamedTuple):
    """Each token takes `picks` of `number` experts, which are divided among `ranks`."""

    width: int
    inner: int
    number: int
    picks: int
    ranks: int = 1

    @property
    def shapes(self) -> list[tuple[int, int]]:
        return [(2 * self.inner, self.width), (self.width, self.inner)]

    def busy(self, tokens: int) -> int:
        """Return how many of one rank's get a token, on average."""
        idle = (1 - self.picks / self.number) ** tokens
        return max(round(self.number / self.ranks * (1 - idle)), 1)


Layer = tuple[Linear, ...]
# It gives a linear's scheme, or None for a dense one.
Format = Callable[[Linear], Scheme | None]


class Meter(TorchDispatchMode):
    """What was computed from the inputs is an activation. The rest belongs to the weight.

    An operator in `divided` touches only one in that many of the rows that it is given.
    """

    def __init__(self, inputs: Sequence[torch.Tensor], divided: Mapping[str, int]) -> None:
        super().__init__()
        self._activations, self._divided = list(inputs), divided
        self.cost = Counter[str]()

    def __torch_dispatch__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = function(*args, **kwargs or {}), function._opname
        inputs, outputs = (
            [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]
            for values in ((args, kwargs), result)
        )
        if any(map(self._is_activation, inputs)):
            self._activations += outputs
        ranks = self._divided.get(name, 1)
        if not function.is_view:
            self.cost["calls"] += 1
            for tensor in (*inputs, *outputs):
                if not self._is_activation(tensor):
                    self.cost["weight bytes"] += tensor.nbytes
                else:
                    whole = "routing" in name and tensor is inputs[0]
                    self.cost["activation bytes"] += tensor.nbytes // (1 if whole else ranks)
        if name in _MATMULS:
            x, width = inputs[0], outputs[0].shape[-1] * (1 + ("swiglu" in name))
            kind = "int8" if x.dtype == torch.int8 else "16-bit"
            self.cost[f"{kind} multiply-adds"] += x.numel() * width // ranks
        if name == "npu_rotate_quant":
            x, matrix = inputs
            self.cost["rotation bytes"] += matrix.nbytes
            self.cost["16-bit multiply-adds"] += x.numel() * max(len(matrix) - _HIDDEN_BLOCK, 0)
        return result

    def _is_activation(self, tensor: torch.Tensor) -> bool:
        return any(tensor is known for known in self._activations)


def _metered(call: Callable[..., object], *inputs: torch.Tensor, **divided: int) -> Counter[str]:
    import torch_npu as double

    double.templates.clear()
    with Meter(inputs, divided) as meter, double.graph_rules():
        call(*inputs)
    for template, workspace in double.templates:
        if template in _EXPANDING:
            meter.cost["expanded bytes"] += workspace
        else:
            ranks = divided.get(_GROUPED[0], 1) if "grouped" in template else 1
            meter.cost["sum bytes"] += workspace // ranks
    return +meter.cost


def _prepared(scheme: Scheme, rows: int, columns: int, experts: int = 0) -> tuple[Any, Operands]:
    """One expert's operands stand for all, since preparing hundreds is slow."""
    shape = (1, rows) if experts else (rows,)
    codes = torch.empty(*shape, columns * scheme.bits // 8, dtype=torch.uint8, device=META)
    scales = torch.empty(*shape, scheme.groups(columns), dtype=DTYPE, device=META)
    weight = QuantizedWeight(scheme, codes.char() if scheme.weights == INT8 else codes, scales)
    matmul = Matmul.of(weight, DTYPE)
    kinds = (fitted(kind, matmul) for kind in ascend.kernels(META))
    kind = next(k for k in kinds if not k.refusal(matmul, experts=bool(experts)))
    kernel = kind(matmul, META)
    if not experts:
        return kernel, kernel.prepare(weight)
    first, *others = (t.new_empty(experts, *t.shape[1:]) for t in kernel.prepare_experts(weight))
    return kernel, [in_nz(first), *others]


def count(
    layer: Layer, form: Format, tokens: int, chip: str = "A2", one_call: bool = False
) -> Counter[str]:
    """Return how many of each thing in `PRICES` the linears take.

    With `one_call`, a kernel never divides its tokens between two calls.
    """
    cost = Counter[str]()
    with npu_double.installed(chip):
        for linear in layer:
            if scheme := form(linear):
                kernel, operands = _prepared(scheme, linear.rows, linear.columns)
                apply = kernel.apply_block if one_call else kernel.apply
                call = functools.partial(apply, operands=operands, bias=None)
            else:
                call = functools.partial(torch.mm, mat2=_empty(linear.rows, linear.columns).T)
            cost += _metered(call, _empty(tokens, linear.columns))
    return cost


def count_experts(
    experts: Experts,
    schemes: Sequence[Scheme | None],
    tokens: int,
    chip: str = "A2",
    replicas: int = 1,
) -> Counter[str]:
    """Likewise for one rank's experts, from the rotation to the second matmul.

    Each of the `replicas` rotates its own tokens, and then every rank gathers them all. So a
    dispatch has a row for each pick, of which the grouped operators touch this rank's alone.
    """
    busy = experts.busy(tokens)
    with npu_double.installed(chip):
        up, down = (
            _prepared(scheme, rows, columns, busy)[1] if scheme else [_empty(busy, columns, rows)]
            for scheme, (rows, columns) in zip(schemes, experts.shapes, strict=True)
        )
        turns = [shared_rotation(s, DTYPE, META) if s and s.rotation else None for s in schemes]
        inputs = _empty(tokens, experts.width), _empty(tokens, experts.picks).int()
        # Dense is spared SwiGLU on other ranks' rows, so that no speed is owed to that.
        sparing = (*_GROUPED, "npu_moe_init_routing_v2", *("npu_swiglu",) * (schemes[0] is None))
        layer = ExpertLayer(as_first(up), down, turns)
        return _metered(layer, *inputs, **dict.fromkeys(sparing, experts.ranks), mm=replicas)


def count_attention(
    heads: int, shared_heads: int, requests: int, context: int, int8: bool
) -> Counter[str]:
    """Count one layer's read of its cache in decoding, and what the int8 cache adds around it."""
    cost = Counter({"activation bytes": requests * context * shared_heads * 128 * 2 * (2 - int8)})
    if not int8:
        return cost
    coding = Coding(shared_heads, 128, DTYPE, META)

    def around(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> None:
        coding.codes(*coding.stored(key, value))
        coding.restore(coding.query(query))

    with npu_double.installed("A2"):
        inputs = (_empty(requests, each, 128) for each in (heads, shared_heads, shared_heads))
        return cost + _metered(around, *inputs)


def _empty(*shape: int) -> torch.Tensor:
    return torch.empty(shape, dtype=DTYPE, device=META)


def microseconds(cost: Mapping[str, int]) -> float:
    return sum(PRICES[thing] * number for thing, number in cost.items())
