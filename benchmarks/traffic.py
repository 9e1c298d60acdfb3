"""A model of time for a decoder layer on an Ascend A2 (910B4), fitted to one lab's measurements.

No NPU runs. The kernels are called on meta tensors, and each operator that the test double receives
is charged for its call, its bytes and its arithmetic. docs/ascend-cost.md gives the method.
"""

import argparse
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks.timing import print_table, verdict
from tests.support import npu_double
from vllm_ext_ascend.kernels import Matmul, ascend
from vllm_ext_ascend.kernels.rotating import fitted
from vllm_ext_ascend.planning.options import VARIABLE, Options
from vllm_ext_ascend.weights.fp8_int4 import INT4
from vllm_ext_ascend.weights.scheme import (
    FP8,
    INT8,
    ROTATIONS,
    W4A8,
    W8A8,
    Inputs,
    Scheme,
    rotated,
    stored_rotation,
)
from vllm_ext_ascend.weights.weight import QuantizedWeight

LAB = "GitHub's GongCheng1919/vllm-ascend910"
# Microseconds a layer of QwQ-32B by tokens, from the lab's reports/midgroup/P4_e2e.md, section 4.3.
MEASURED = {
    "dense": {1: 1072, 16: 1295, 32: 1372, 64: 1584, 128: 1709, 256: 2377},
    "int4 g128, one call": {1: 441, 16: 922, 32: 1873, 64: 1991, 128: 2236, 256: 2679},
    "W8A8": {1: 485, 16: 595, 32: 687, 64: 830, 128: 933, 256: 1496},
    "W8A8, down_proj dense": {1: 792, 16: 970, 64: 1209, 128: 1223},
}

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
}
# Fitted. Microseconds for attention, norms and all else in a layer, whatever its format.
REST, REST_PER_TOKEN = 120.0, 1.0
MOST_ERROR, LEAST_SPEED = 1 / 3, 1.3

TOKENS = (1, 8, 16, 32, 64, 128, 256, 512)
META, DTYPE = torch.device("meta"), torch.bfloat16
_MATMULS = ("mm", "npu_grouped_matmul", "npu_quant_matmul", "npu_weight_quant_batchmatmul")
_EXPANDING = ("custom", "grouped antiquant")


class Linear(NamedTuple):
    """Routed experts are `experts` such matrices, of which a token meets `picks`."""

    name: str
    rows: int
    columns: int
    experts: int = 0
    picks: int = 1


Layer = tuple[Linear, ...]
# It gives a linear's scheme, or None for a dense one.
Format = Callable[[Linear], Scheme | None]


def _decoder(width: int, qkv: int, mlp: int) -> Layer:
    attention = Linear("qkv_proj", qkv, width), Linear("o_proj", width, width)
    return *attention, Linear("gate_up_proj", 2 * mlp, width), Linear("down_proj", width, mlp)


def _experts(width: int, mlp: int, experts: int, picks: int) -> Layer:
    gate_up = Linear("gate_up_proj", 2 * mlp, width, experts, picks)
    return gate_up, Linear("down_proj", width, mlp, experts, picks)


LLAMA, QWQ = _decoder(4096, 6144, 14336), _decoder(5120, 7168, 27648)
LAYERS = {
    "QwQ-32B": QWQ,
    "Llama-8B": LLAMA,
    "SmolLM2-1.7B": _decoder(2048, 6144, 8192),
    "Qwen3-Next's experts": _experts(2048, 512, experts=512, picks=10),
}


def _all(scheme: Scheme | None) -> Format:
    return lambda _: scheme


def _fp8_int4(setting: str) -> Format:
    options = Options("A2", fp8_int4=setting)
    return lambda linear: options.linear(
        INT4 if linear.name == "gate_up_proj" else FP8, linear.rows, linear.columns, DTYPE
    )


def _blocks_up_to(widest: Callable[[int], int]) -> Format:
    def scheme(linear: Linear) -> Scheme:
        blocks = (b for b in ROTATIONS if b <= widest(linear.rows) and not linear.columns % b)
        return replace(W8A8, rotation=max(blocks))

    return scheme


FORMATS: dict[str, Format] = {
    "dense": _all(None),
    "rotated W8A8": lambda linear: rotated(W8A8, linear.rows, linear.columns),
    "W8A8": _all(W8A8),
    "W4A8": lambda linear: stored_rotation(
        W4A8, linear.rows, linear.columns, divided=linear.name in ("o_proj", "down_proj")
    ),
    "W8A8, down_proj dense": lambda linear: None if linear.name == "down_proj" else W8A8,
    "int4 g128": _all(Scheme(4, 128)),
    "int4 g64": _all(Scheme(4, 64)),
    "int4 g32": _all(Scheme(4, 32)),
    "W8A16": _all(INT8),
    "W8A16, int8 activations": _all(Scheme(8, inputs=Inputs.INT8_IF_FASTER)),
    "fp8_int4": _fp8_int4(""),
    **{f"fp8_int4, {VARIABLE}={value}": _fp8_int4(value) for value in ("none", "fp8", "all")},
}
BLOCK_RULES: dict[str, Format] = {
    "as served": FORMATS["rotated W8A8"],
    "up to rows / 2": _blocks_up_to(lambda rows: max(rows // 2, 128)),
    "up to 1,024": _blocks_up_to(lambda _: 1024),
    "none": FORMATS["W8A8"],
}


class Meter(TorchDispatchMode):
    """What was computed from the inputs is an activation. The rest belongs to the weight."""

    def __init__(self, x: torch.Tensor, cost: Counter[str]) -> None:
        super().__init__()
        self._activations, self._cost = [x], cost

    def __torch_dispatch__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        inputs, outputs = (
            [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]
            for values in ((args, kwargs), result)
        )
        if any(map(self._is_activation, inputs)):
            self._activations += outputs
        if not function.is_view:
            self._cost["calls"] += 1
            for tensor in (*inputs, *outputs):
                kind = "activation" if self._is_activation(tensor) else "weight"
                self._cost[f"{kind} bytes"] += tensor.nbytes
        if function._opname in (*_MATMULS, "npu_rotate_quant"):
            # Each input is multiplied into one row of outputs, or into its block of the rotation.
            x, row = inputs[0], outputs[0] if function._opname in _MATMULS else inputs[1]
            kind = "int8" if x.dtype == torch.int8 else "16-bit"
            self._cost[f"{kind} multiply-adds"] += x.numel() * row.shape[-1]
        return result

    def _is_activation(self, tensor: torch.Tensor) -> bool:
        return any(tensor is known for known in self._activations)


def _call(
    linear: Linear, scheme: Scheme | None, tokens: int, one_call: bool
) -> Callable[[torch.Tensor], object]:
    """Experts are routed evenly, and only those that get a token are read."""
    stack = (min(linear.experts, tokens * linear.picks),) if linear.experts else ()
    shape = (*stack, linear.rows)
    counts = torch.empty(stack, dtype=torch.int64, device=META)
    if scheme is None:
        import torch_npu

        dense = torch.empty(*shape, linear.columns, dtype=DTYPE, device=META).mT
        if not stack:
            return lambda x: x @ dense
        grouping = {"split_item": 2, "group_type": 0, "group_list": counts, "group_list_type": 1}
        return lambda x: torch_npu.npu_grouped_matmul([x], [dense], **grouping)
    codes = torch.empty(*shape, linear.columns * scheme.bits // 8, dtype=torch.uint8, device=META)
    scales = torch.empty(*shape, scheme.groups(linear.columns), dtype=DTYPE, device=META)
    weight = QuantizedWeight(scheme, codes.char() if scheme.weights == INT8 else codes, scales)
    matmul = Matmul.of(weight, DTYPE)
    kinds = (fitted(kind, matmul) for kind in ascend.kernels(META))
    kind = next(k for k in kinds if (k.takes_experts if stack else k.takes)(matmul, META))
    kernel: Any = kind(matmul, META)
    if stack:  # One expert's operands stand for all, since preparing hundreds is slow.
        one = kernel.prepare_experts(weight[:1])
        stacked = [tensor.new_empty(*stack, *tensor.shape[1:]) for tensor in one]
        return lambda x: kernel.apply_sorted(x, stacked, counts, counted=True)
    operands = kernel.prepare(weight)
    return lambda x: (kernel.apply_block if one_call else kernel.apply)(x, operands, None)


def count(
    layer: Layer, form: Format, tokens: int, chip: str = "A2", one_call: bool = False
) -> Counter[str]:
    """Return how many of each thing in `PRICES` the linears take.

    With `one_call`, a kernel never divides its tokens between two calls.
    """
    cost = Counter[str]()
    with npu_double.installed(chip) as double:
        for linear in layer:
            call = _call(linear, form(linear), tokens, one_call)
            x = torch.empty(tokens * linear.picks, linear.columns, dtype=DTYPE, device=META)
            with Meter(x, cost), double.graph_rules():
                call(x)
    for template, workspace in double.templates:
        cost["expanded bytes" if template in _EXPANDING else "sum bytes"] += workspace
    return +cost


def microseconds(cost: Mapping[str, int]) -> float:
    return sum(PRICES[thing] * number for thing, number in cost.items())


def rest(tokens: int) -> float:
    return REST + REST_PER_TOKEN * tokens


def speed(layer: Layer, form: Format, tokens: int, chip: str = "A2", whole: bool = False) -> float:
    """Return dense's time over the format's: for the linears, or else for the `whole` layer."""
    dense, ours = (
        microseconds(count(layer, each, tokens, chip)) + whole * rest(tokens)
        for each in (FORMATS["dense"], form)
    )
    return dense / ours


def as_measured(name: str, tokens: int) -> float:
    """Return the model's microseconds for a figure of `MEASURED`."""
    form = name.removesuffix(", one call")
    return microseconds(count(QWQ, FORMATS[form], tokens, one_call=form != name)) + rest(tokens)


def _beside_measured() -> Iterator[list[object]]:
    dense = {tokens: as_measured("dense", tokens) for tokens in MEASURED["dense"]}
    for name, row in MEASURED.items():
        for tokens, measured in row.items():
            modelled = as_measured(name, tokens)
            speeds = MEASURED["dense"][tokens] / measured, dense[tokens] / modelled
            errors = modelled / measured - 1, speeds[1] / speeds[0] - 1
            yield [
                *(name, tokens, measured, f"{modelled:.0f}", f"{errors[0]:+.0%}"),
                *(*(f"{ratio:.2f}×" for ratio in speeds), f"{errors[1]:+.0%}"),
                "met" if max(map(abs, errors)) <= MOST_ERROR else "MISSED",
            ]


def _formats(chip: str) -> Iterator[list[object]]:
    dense = [count(LLAMA, FORMATS["dense"], tokens, chip) for tokens in TOKENS]
    for name, form in FORMATS.items():
        costs = [count(LLAMA, form, tokens, chip) for tokens in TOKENS]
        speeds = (microseconds(d) / microseconds(c) for d, c in zip(dense, costs, strict=True))
        share = costs[0]["weight bytes"] / dense[0]["weight bytes"]
        yield [name, costs[0]["calls"], f"{share:.2f}", *(f"{ratio:.2f}×" for ratio in speeds)]


def _rotations(chip: str, whole: bool) -> Iterator[list[object]]:
    for model, layer in LAYERS.items():
        if whole and layer not in (QWQ, LLAMA):  # The rest was fitted on a large dense layer.
            continue
        for rule, form in BLOCK_RULES.items():
            schemes = (form(linear) for linear in layer)
            blocks = ", ".join(str(each.rotation) for each in schemes if each and each.rotation)
            speeds = [speed(layer, form, tokens, chip, whole) for tokens in TOKENS]
            cells = (f"{ratio:.2f}×" for ratio in speeds)
            yield [model, rule, blocks, *cells, verdict(min(speeds), LEAST_SPEED)]


def _w4a8(chip: str) -> Iterator[list[object]]:
    for model, layer in LAYERS.items():
        schemes = map(FORMATS["W4A8"], layer)
        blocks = ", ".join(str(each.rotation) for each in schemes if each)
        speeds = [speed(layer, FORMATS["W4A8"], tokens, chip) for tokens in TOKENS]
        yield [model, blocks, *(f"{ratio:.2f}×" for ratio in speeds), verdict(min(speeds), 1)]


def _two_calls(chip: str) -> Iterator[list[object]]:
    for model in ("QwQ-32B", "Llama-8B"):
        for group in (128, 64):
            for tokens in (group // 8 + 1, 3 * group // 16, group // 4):
                one, served = (
                    microseconds(count(LAYERS[model], _all(Scheme(4, group)), tokens, chip, single))
                    for single in (True, False)
                )
                yield [
                    model,
                    group,
                    tokens,
                    f"{one:.0f}",
                    f"{served:.0f}",
                    f"{1 - served / one:.0%}",
                ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chip", choices=("A2", "A3", "950"), default="A2")
    chip = parser.parse_args().chip
    print("\nA model of time, fitted to one lab's figures for an A2 (910B4). No NPU ran here.\n")
    if chip == "A2":
        print(f"A whole layer of QwQ-32B. Measured by {LAB}, reports/midgroup/P4_e2e.md.\n")
        times = ["Measured, µs", "Model, µs", "Error"]
        speeds = ["Measured speed", "Model's speed", "Error"]
        print_table(["Format", "Tokens", *times, *speeds, "Within a third"], _beside_measured())
    else:
        print(f"These are the {chip}'s operators at the A2's prices, so they are rougher still.\n")
    columns = [f"{tokens} token{'s' * (tokens > 1)}" for tokens in TOKENS]
    print("Modelled speed over dense, for the linears of a Llama-8B layer.\n")
    print_table(["Format", "Calls at 1 token", "Weight bytes over dense", *columns], _formats(chip))
    for whole, what in ((False, "the linears"), (True, "a whole layer")):
        print(f"Modelled speed of rotated W8A8 over dense, for {what}.\n")
        print_table(["Model", "Rule", "Blocks", *columns, "Target"], _rotations(chip, whole))
    print("Modelled speed of W4A8 over dense, for the linears.\n")
    print_table(["Model", "Blocks", *columns, "Target"], _w4a8(chip))
    if chip != "950":
        print("Modelled time of int4 linears just beyond the fast template's limit.\n")
        header = ["Model", "Group", "Tokens", "One call each, µs", "As served, µs", "Saved"]
        print_table(header, _two_calls(chip))


if __name__ == "__main__":
    main()
