"""Compressed products against dense ones, with weights that come from memory, not from cache."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.nn import functional

from benchmarks.timing import default_device, describe, print_table, race, verdict
from vllm_ext_ascend import ops
from vllm_ext_ascend.constants import GROUP_SIZE
from vllm_ext_ascend.ops.reference import ReferenceBackend

# Every rival cycles through this many bytes of weights: more than any last-level cache holds.
POOL_BYTES = 2**29
SHAPES = {"int4": (6144, 2048), "FP8": (2048, 6144)}
# Least speed against the faster dense product, by device, kind and token count.
TARGETS = {
    "cpu": {
        "int4": {1: 1.5, 16: 1.0, 128: 1 / 1.1, 512: 1 / 1.1},
        "FP8": {1: 1.2, 16: 1.0, 128: 1 / 1.1, 512: 1 / 1.1},
    },
}
Pool = Iterator[tuple[Any, ...]]


def pool(*tensors: torch.Tensor) -> Pool:
    copies = -(-POOL_BYTES // sum(tensor.nbytes for tensor in tensors))
    return itertools.cycle([tuple(tensor.clone() for tensor in tensors) for _ in range(copies)])


def random_matrix(rows: int, columns: int, int4: bool) -> tuple[torch.Tensor, torch.Tensor]:
    if int4:
        weight = torch.randint(256, (rows, columns // 2), dtype=torch.uint8)
    else:
        weight = (64 * torch.randn(rows, columns)).to(torch.float8_e4m3fn).view(torch.uint8)
    return weight, (torch.rand(rows, columns // GROUP_SIZE if int4 else 1) / 100).bfloat16()


def measure(kind: str, device: torch.device, shares: list[list[str]]) -> Iterator[list[object]]:
    rows, columns = SHAPES[kind]
    int4 = kind == "int4"
    weight, scale = (tensor.to(device) for tensor in random_matrix(rows, columns, int4))
    dense = torch.randn(rows, columns, device=device)
    packed, dense16, dense32 = pool(weight, scale), pool(dense.bfloat16()), pool(dense)
    whole = torch.ones(POOL_BYTES // 4, device=device)

    def expand(x: torch.Tensor, weight: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
        return ReferenceBackend().linear(x, weight, scale, None, int4)

    def rivals(x: torch.Tensor) -> dict[str, Callable[[], object]]:
        x32 = x.float()
        return {
            "ours": lambda: ops.linear(x, *next(packed), int4=int4),
            "expand": lambda: expand(x, *next(packed)),
            "bf16": lambda: functional.linear(x, *next(dense16)),
            "fp32": lambda: functional.linear(x32, *next(dense32)),
            **({"read": whole.sum} if len(x) == 1 else {}),
        }

    for tokens in (1, 16, 128, 512):
        x = torch.randn(tokens, columns, device=device).bfloat16()
        seconds = race(rivals(x), device, rounds=7 if tokens <= 16 else 5)
        if tokens == 1:
            ours = (weight.nbytes + scale.nbytes) / seconds["ours"] / 1e9
            peak = whole.nbytes / seconds.pop("read") / 1e9
            shares.append([kind, f"{ours:.1f}", f"{peak:.1f}", f"{ours / peak:.0%}"])
        speed = min(seconds["bf16"], seconds["fp32"]) / seconds["ours"]
        target = TARGETS.get(device.type, {}).get(kind, {}).get(tokens)
        yield [
            f"{kind} {rows} × {columns}",
            tokens,
            *(f"{1e3 * time:.3g}" for time in seconds.values()),
            f"{speed:.2f}×",
            verdict(speed, target) if target else "none",
        ]


@torch.inference_mode()
def main() -> None:
    torch.manual_seed(0)
    device = default_device()
    print(f"Compressed linears, BF16 input, in ms. {describe(device)}\n")
    shares: list[list[str]] = []
    print_table(
        ["Matrix", "Tokens", "Ours", "Expand", "Dense BF16", "Dense fp32", "Speed", "Target"],
        (row for kind in SHAPES for row in measure(kind, device, shares)),
    )
    print_table(["One token", "Weights read, GB/s", "Plain sum, GB/s", "Share"], shares)


if __name__ == "__main__":
    main()
