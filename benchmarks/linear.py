"""Quantized matmuls against dense ones, with weights that come from memory, not from cache."""

import functools
import mmap
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch.nn import functional

from benchmarks.results import Result, table
from benchmarks.timing import default_device, describe, race
from vllm_ext_ascend import kernels
from vllm_ext_ascend.diagnostics.survey import prepared
from vllm_ext_ascend.diagnostics.timing import POOL_BYTES, Work, over, pool, usual_dtype
from vllm_ext_ascend.kernels import Matmul
from vllm_ext_ascend.kernels.samples import sample_weight
from vllm_ext_ascend.weights.scheme import FP8, INT8, Inputs, Scheme, rotated

SCHEMES = {
    "int4 g16": (Scheme(4, 16), (6144, 2048)),
    "int4 g32": (Scheme(4, 32), (6144, 2048)),
    "int4 g128": (Scheme(4, 128), (6144, 2048)),
    "FP8": (FP8, (2048, 6144)),
    "int8": (Scheme(8), (2048, 6144)),
    "FP8 g128": (Scheme(8, 128, floating=True), (2048, 6144)),
    "rotated int8": (rotated(INT8, 2048, 6144), (2048, 6144)),
    "rotated int4": (Scheme(4, rotation=1024), (6144, 2048)),
    "FP4 g16": (Scheme(4, 16, floating=True), (6144, 2048)),
}
CPU_ONLY = ("FP8 g128", "int4 g32", "rotated int8", "rotated int4", "FP4 g16")
CPU_TOKENS, DEVICE_TOKENS = (1, 4, 16, 128, 2048), (1, 16, 64, 128, 256, 512, 1024, 4096)
SHARE_OF_BANDWIDTH, ROUNDED_FROM, ROUNDED_SPEED = 0.8, 128, 1.4
# On a CPU, this many tokens may take this many times as long as one.
FEW_TOKENS, FEW_TOKENS_COST = 4, 1.3


def target(device: torch.device, scheme: Scheme, tokens: int) -> float | None:
    """The least speed against the fastest dense matmul. Those for CUDA are meant for an H100."""
    if device.type == "cpu":
        return {1: None, 16: 1.3}.get(tokens, 0.95)
    if device.type == "cuda" and tokens <= 16:
        return 2.0 if scheme.bits == 4 else 1.5
    return 0.87 if device.type == "cuda" and tokens >= 512 else None


def _dense_pool(matrix: torch.Tensor) -> list[Sequence[torch.Tensor]]:
    return pool(lambda: [matrix.clone()])


class Dense:
    """Every dense matmul that torch has for a shape. Many CPUs are faster in float32."""

    def __init__(self, shape: tuple[int, int], device: torch.device) -> None:
        dtypes = [usual_dtype(device), *([torch.float32] if device.type == "cpu" else [])]
        self.pools = {dtype: _dense_pool(torch.randn(shape).to(device, dtype)) for dtype in dtypes}
        self.packed = []
        if device.type == "cpu" and torch.ops.mkldnn._is_mkldnn_bf16_supported():
            pack = torch.ops.mkldnn._reorder_linear_weight  # As vLLM holds a dense layer.
            self.packed = [[pack(weight, 32)] for (weight,) in self.pools[torch.bfloat16]]
        self._fastest: str | None = None

    def works(self, x: torch.Tensor, only_fastest: bool) -> dict[str, Work]:
        """The fastest is found once, since an emulated dtype takes seconds for many tokens."""
        works = {
            f"dense {str(dtype).removeprefix('torch.')}": over(
                copies, functools.partial(functional.linear, x.to(dtype))
            )
            for dtype, copies in self.pools.items()
        }
        if self.packed:
            linear = torch.ops.mkldnn._linear_pointwise
            works["packed oneDNN"] = over(self.packed, lambda w: linear(x, w, None, "none", [], ""))
        if only_fastest and self._fastest is None:
            seconds = race({name: work.run for name, work in works.items()}, x.device, 3, 0.02)
            self._fastest = min(seconds, key=seconds.__getitem__)
        return {n: work for n, work in works.items() if not only_fastest or n == self._fastest}


@functools.cache
def plain_memory(device: torch.device) -> torch.Tensor:
    """On a CPU it lies on huge pages, as the kernels' weights do."""
    if device.type != "cpu":
        return torch.ones(POOL_BYTES // 4, device=device)
    memory = mmap.mmap(-1, POOL_BYTES, mmap.MAP_PRIVATE)
    memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=torch.float32).fill_(1)


def measure(name: str, dense: Dense, device: torch.device) -> Iterator[Result]:
    (scheme, shape), dtype, cpu = SCHEMES[name], usual_dtype(device), device.type == "cpu"
    exact, rounding = (
        kernels.select(Matmul(replace(scheme, inputs=inputs), *shape, dtype, dtype), device)
        for inputs in (Inputs.FLOAT, Inputs.INT8_IF_FASTER)
    )
    weight = sample_weight(exact.matmul).to(device)
    copies = pool(lambda: prepared(exact, weight))
    same = type(rounding) is type(exact)
    rounded_copies = copies if same else pool(lambda: prepared(rounding, weight))
    whole = plain_memory(device)

    def ours(kernel: kernels.Kernel, x: torch.Tensor) -> Work:
        held = copies if kernel is exact else rounded_copies
        return over(held, lambda *operands: kernels.matmul(kernel, x, operands))

    def inputs(tokens: int) -> torch.Tensor:
        return torch.randn(tokens, shape[1]).to(dtype).to(device)

    for operands in copies:  # A weight's first matmul on a CPU moves it to huge pages.
        kernels.matmul(exact, inputs(1), operands)
    for tokens in CPU_TOKENS if cpu else DEVICE_TOKENS:
        x = inputs(tokens)
        rivals = dense.works(x, cpu and tokens >= ROUNDED_FROM)
        sides = {"ours": ""}
        works = {"ours": ours(exact, x), **rivals}
        # A CPU may keep inputs exact where it is asked to round them, if that is as fast.
        if (cpu and not scheme.fp8) or (tokens >= ROUNDED_FROM and rounding.rounds_inputs(tokens)):
            sides["rounded"] = ", int8 activations"
            if rounding.rounds_inputs(tokens):
                works["rounded"] = ours(rounding, x)
        if tokens == 1:
            works["sum"] = Work(whole.sum, 1)
            works["dot"] = Work(functools.partial(torch.dot, *whole.view(2, -1)), 1)
        if cpu and tokens == FEW_TOKENS:
            works["one"] = ours(exact, inputs(1))
        rounds = 3 if cpu and tokens > ROUNDED_FROM else 7
        runs = race({n: work.run for n, work in works.items()}, device, rounds, 0.02)
        seconds = {n: runs[n] / work.calls for n, work in works.items()}
        seconds.setdefault("rounded", seconds["ours"])
        load = f"{tokens:,} token{'s' * (tokens > 1)}"
        if tokens == 1:
            read = sum(tensor.nbytes for tensor in copies[0]) / seconds["ours"] / 1e9
            peak = whole.nbytes / min(seconds["sum"], seconds["dot"]) / 1e9
            share = SHARE_OF_BANDWIDTH if cpu else None
            yield Result(f"Matmul, {name}", load, "a plain read", "GB/s", read, peak, share)
        speeds = {n: 2e-9 * x.numel() * shape[0] / time for n, time in seconds.items()}
        best = max(rivals, key=speeds.__getitem__)
        for side, suffix in sides.items():
            work, least = f"Matmul, {name}{suffix}", target(device, scheme, tokens)
            if suffix:
                least = ROUNDED_SPEED if cpu and tokens >= ROUNDED_FROM else None
            if "one" in seconds:
                times = 1e6 * seconds[side], 1e6 * seconds["one"]
                yield Result(work, load, "one token", "µs", *times, most=FEW_TOKENS_COST)
            yield Result(work, load, best, "GFLOP/s", speeds[side], speeds[best], least)


@torch.inference_mode()
def results() -> Iterator[Result]:
    torch.manual_seed(0)
    device = default_device()
    dense = functools.lru_cache(1)(Dense)
    for name, (_, shape) in sorted(SCHEMES.items(), key=lambda item: item[1][1], reverse=True):
        if device.type == "cpu" or name not in CPU_ONLY:
            yield from measure(name, dense(shape, device), device)


if __name__ == "__main__":
    print(describe(default_device()), table(results()), sep="\n\n")
