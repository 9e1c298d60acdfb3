"""A model of cost on Ascend: operators and bytes for one decoder layer of Llama-8B.

No NPU runs. The kernels are called on meta tensors, and each operator that the test double receives
is counted as reading its inputs and writing its outputs once. Workspaces follow CANN's source and
count in full, although a chip's L2 cache may absorb them.
"""

import argparse
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks.timing import print_table
from tests.support import npu_double
from vllm_ext_ascend.kernels import Matmul, ascend
from vllm_ext_ascend.kernels.rotating import fitted
from vllm_ext_ascend.layers.options import VARIABLE, Options
from vllm_ext_ascend.weights.fp8_int4 import INT4
from vllm_ext_ascend.weights.scheme import FP8, INT8, W8A8, Inputs, Scheme
from vllm_ext_ascend.weights.weight import QuantizedWeight

LINEARS = {
    "qkv_proj": (6144, 4096),
    "o_proj": (4096, 4096),
    "gate_up_proj": (28672, 4096),
    "down_proj": (4096, 14336),
}
TOKENS = (1, 8, 64, 512)
PARTS = ("weights", "workspace", "activations")
META = torch.device("meta")


class Format(NamedTuple):
    """`scheme` is None for `fp8_int4`. On A2, `target` is a ratio and the most tokens for it."""

    scheme: Scheme | None
    int8_weights: str = ""
    target: tuple[float, int] = (0, 0)


FORMATS = {
    "int4 g128": Format(Scheme(4, 128), target=(0.4, 1)),
    "int4 g64": Format(Scheme(4, 64)),
    "int4 g32": Format(Scheme(4, 32)),
    "W8A16": Format(INT8),
    "W8A16, int8 activations": Format(Scheme(8, inputs=Inputs.INT8_IF_FASTER)),
    "W8A8": Format(W8A8, target=(0.55, 512)),
    "fp8_int4": Format(None),
    f"fp8_int4, {VARIABLE}=none": Format(None, int8_weights="none"),
    f"fp8_int4, {VARIABLE}=all": Format(None, int8_weights="all", target=(0.55, 64)),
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
            self._cost["operators"] += 1
            for tensor in (*inputs, *outputs):
                self._cost["activations" if self._is_activation(tensor) else "weights"] += (
                    tensor.nbytes
                )
        return result

    def _is_activation(self, tensor: torch.Tensor) -> bool:
        return any(tensor is known for known in self._activations)


def _linear(form: Format | None, name: str, dtype: torch.dtype) -> Callable[[torch.Tensor], object]:
    rows, columns = LINEARS[name]
    if form is None:
        dense = torch.empty(rows, columns, dtype=dtype, device=META)
        return lambda x: x @ dense.T
    scheme = form.scheme or (INT4 if name == "gate_up_proj" else FP8)
    if not form.scheme:
        scheme = Options("npu", fp8_int4=form.int8_weights).linear(scheme, rows, columns, dtype)
    codes = torch.empty(rows, columns * scheme.bits // 8, dtype=torch.uint8, device=META)
    scales = torch.empty(rows, scheme.groups(columns), dtype=dtype, device=META)
    weight = QuantizedWeight(scheme, codes.char() if scheme.weights == INT8 else codes, scales)
    matmul = Matmul.of(weight, dtype)
    kinds = [fitted(kind, matmul) for kind in ascend.kernels(META)]
    kernel = next(kind(matmul, META) for kind in kinds if kind.takes(matmul, META))
    operands = kernel.prepare(weight)
    return lambda x: kernel.apply(x, operands, None)


def count(form: Format | None, tokens: int, chip: str = "A2") -> Counter[str]:
    """Return operators, and bytes of weights, workspace and activations. None is dense."""
    cost, dtype = Counter[str](), torch.bfloat16
    with npu_double.installed(chip) as double:
        for name, (_, columns) in LINEARS.items():
            call, x = (
                _linear(form, name, dtype),
                torch.empty(tokens, columns, dtype=dtype, device=META),
            )
            with Meter(x, cost), double.graph_rules():
                call(x)
    cost["workspace"] = sum(workspace for _, workspace in double.templates)
    return cost


def against_dense(cost: Counter[str], dense: Counter[str], *parts: str) -> float:
    return sum(cost[part] for part in parts) / sum(dense[part] for part in parts)


def _rows(chip: str) -> Iterator[list[object]]:
    dense = {tokens: count(None, tokens, chip) for tokens in TOKENS}
    for name, form in {"dense": None, **FORMATS}.items():
        for tokens in TOKENS:
            cost = count(form, tokens, chip)
            ratios = [against_dense(cost, dense[tokens], *PARTS[:end]) for end in (1, 2, 3)]
            target, up_to = form.target if form and chip != "950" else (0, 0)
            yield [
                *(name, tokens, cost["operators"]),
                *(f"{cost[part] / 2**20:.1f}" for part in PARTS),
                *(f"{ratio:.2f}×" for ratio in ratios),
                _verdict(target, *ratios[:2]) if tokens <= up_to else "",
            ]


def _verdict(target: float, alone: float, with_workspace: float) -> str:
    if with_workspace <= target:
        return f"{target}×, met"
    return f"{target}×, MISSED{' once the workspace counts' * (alone <= target)}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chip", choices=("A2", "A3", "950"), default="A2")
    chip = parser.parse_args().chip
    print(f"\nA model of cost for the {chip}, counted on a test double. No NPU ran.\n")
    sizes = [f"{part.capitalize()}, MiB" for part in PARTS]
    ratios = ["Weights against dense", "With workspace", "With activations too", "Target"]
    print_table(["Format", "Tokens", "Operators", *sizes, *ratios], _rows(chip))


if __name__ == "__main__":
    main()
