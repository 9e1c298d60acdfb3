"""How fast this CPU converts one layer's weights to rotated int8, as a load does."""

import functools
from collections.abc import Iterator

import torch

from benchmarks.timing import describe, print_table, race
from vllm_ext_ascend.kernels import Matmul
from vllm_ext_ascend.kernels.samples import sample_weight
from vllm_ext_ascend.weights.conversion import converted
from vllm_ext_ascend.weights.scheme import W8A8, Scheme, rotated
from vllm_ext_ascend.weights.weight import QuantizedWeight

ROWS, COLUMNS, TARGET = 6144, 4096, 100
CPU = torch.device("cpu")
SCHEMES = {
    "Block FP8": Scheme(8, 128, floating=True),
    "NVFP4": Scheme(4, 16, floating=True),
    "AWQ": Scheme(4, 128, zero_points=True),
}


def sources() -> dict[str, QuantizedWeight | torch.Tensor]:
    stored = {
        name: sample_weight(Matmul(scheme, ROWS, COLUMNS, torch.bfloat16, torch.float32))
        for name, scheme in SCHEMES.items()
    }
    return {"BF16": torch.randn(ROWS, COLUMNS).bfloat16(), **stored}


def _rows() -> Iterator[list[object]]:
    scheme = rotated(W8A8, ROWS, COLUMNS)
    works = {
        n: functools.partial(converted, s, scheme, torch.bfloat16) for n, s in sources().items()
    }
    for name, seconds in race(works, CPU, 5, 0.1).items():
        speed = ROWS * COLUMNS / seconds / 1e6
        yield [name, f"{speed:.0f}", f"{TARGET}, {'met' if speed >= TARGET else 'MISSED'}"]


if __name__ == "__main__":
    print(describe(CPU), end="\n\n")
    print_table(["Stored as", "Million weights a second", "Target"], _rows())
