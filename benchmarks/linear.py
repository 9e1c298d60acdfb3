"""Compressed products against dense ones, with weights that come from memory, not from cache."""

import functools
from collections.abc import Iterator

import torch
from torch.nn import functional
from vllm_ext_ascend.ops.formats import Form
from vllm_ext_ascend.ops.reference import ReferenceBackend
from vllm_ext_ascend.ops.timing import POOL_BYTES, Work, over, pool, random_matrix, usual_dtype

from benchmarks.timing import default_device, describe, print_table, race, verdict
from vllm_ext_ascend import ops

SHAPES = {Form.INT4: (6144, 2048), Form.FP8: (2048, 6144), Form.INT8: (2048, 6144)}
# Least speed against the faster dense product, by device, form and token count. Those for CUDA
# are meant for an H100.
TARGETS = {
    "cpu": {
        Form.INT4: {1: 1.5, 16: 1.0, 128: 1 / 1.1, 512: 1 / 1.1},
        Form.FP8: {1: 1.2, 16: 1.0, 128: 1 / 1.1, 512: 1 / 1.1},
    },
    "cuda": {
        Form.INT4: {1: 2.0, 16: 2.0, 512: 1 / 1.15, 1024: 1 / 1.15, 4096: 1 / 1.15},
        Form.FP8: {1: 1.5, 16: 1.5, 512: 1 / 1.15, 1024: 1 / 1.15, 4096: 1 / 1.15},
    },
}
CPU_TOKENS, DEVICE_TOKENS = (1, 16, 128, 512), (1, 16, 64, 128, 256, 512, 1024, 4096)


def dense_dtypes(device: torch.device) -> list[torch.dtype]:
    """Many CPUs multiply float32 faster than BF16."""
    return [usual_dtype(device), *([torch.float32] if device.type == "cpu" else [])]


def measure(form: Form, device: torch.device, shares: list[list[str]]) -> Iterator[list[object]]:
    rows, columns = SHAPES[form]
    dtype, int4 = usual_dtype(device), form is Form.INT4
    matrix = random_matrix(form, rows, columns, dtype)
    packed = pool(matrix, device)
    dense = {d: pool([torch.randn(rows, columns).to(d)], device) for d in dense_dtypes(device)}
    whole = torch.ones(POOL_BYTES // 4, device=device)
    for tokens in CPU_TOKENS if device.type == "cpu" else DEVICE_TOKENS:
        x = torch.randn(tokens, columns).to(dtype).to(device)
        expand = functools.partial(ReferenceBackend().linear, x, bias=None, int4=int4)
        works = {
            "ours": over(packed, functools.partial(ops.linear, x, int4=int4)),
            "expand": over(packed, expand),
            **{
                str(d): over(copies, functools.partial(functional.linear, x.to(d)))
                for d, copies in dense.items()
            },
            **({"read": Work(whole.sum, 1)} if tokens == 1 else {}),
        }
        runs = race({n: work.run for n, work in works.items()}, device, 7 if tokens <= 16 else 5)
        seconds = {name: runs[name] / work.calls for name, work in works.items()}
        if tokens == 1:
            ours = sum(tensor.nbytes for tensor in matrix) / seconds["ours"] / 1e9
            peak = whole.nbytes / seconds.pop("read") / 1e9
            shares.append([form.value, f"{ours:.1f}", f"{peak:.1f}", f"{ours / peak:.0%}"])
        speed = min(seconds[str(d)] for d in dense) / seconds["ours"]
        target = TARGETS.get(device.type, {}).get(form, {}).get(tokens)
        yield [
            f"{form.value} {rows} × {columns}",
            tokens,
            ops.backend_for(x.device).route(form, tokens, rows, columns, dtype).name,
            *(f"{1e3 * time:.{3 if time < 1 else 4}g}" for time in seconds.values()),
            f"{speed:.2f}×",
            verdict(speed, target) if target else "none",
        ]


@torch.inference_mode()
def main() -> None:
    torch.manual_seed(0)
    device = default_device()
    names = [str(dtype).removeprefix("torch.") for dtype in dense_dtypes(device)]
    print(f"Compressed linears, {names[0]} input, in ms. {describe(device)}\n")
    tuned = {Form.INT4, Form.FP8, *(route.form for route in ops.backend_for(device).routes)}
    shares: list[list[str]] = []
    dense = [f"Dense {name}" for name in names]
    print_table(
        ["Matrix", "Tokens", "Route", "Ours", "Expand", *dense, "Speed", "Target"],
        (row for form in SHAPES if form in tuned for row in measure(form, device, shares)),
    )
    print_table(["One token", "Weights read, GB/s", "Plain sum, GB/s", "Share"], shares)


if __name__ == "__main__":
    main()
