"""Products to time, as an engine runs them: weights from memory, and launches from a graph."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from vllm_ext_ascend.constants import GROUP_SIZE
from vllm_ext_ascend.ops import npu
from vllm_ext_ascend.ops.formats import Form
from vllm_ext_ascend.ops.int8 import to_int8

# Each product cycles through this many bytes of weights: more than any last-level cache holds.
POOL_BYTES = 2**29
Operands = Sequence[torch.Tensor]


class Work(NamedTuple):
    run: Callable[[], object]
    calls: int


def usual_dtype(device: torch.device) -> torch.dtype:
    old = (device.type == "npu" and npu.chip() == "310P") or (
        device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0)
    )
    return torch.float16 if old else torch.bfloat16


def random_matrix(form: Form, rows: int, columns: int, dtype: torch.dtype) -> Operands:
    """Return a weight and its scale, on the host."""
    if form is Form.INT4:
        weight = torch.randint(256, (rows, columns // 2), dtype=torch.uint8)
        return weight, (torch.rand(rows, columns // GROUP_SIZE) / 100).bfloat16()
    weight = (64 * torch.randn(rows, columns)).to(torch.float8_e4m3fn).view(torch.uint8)
    scale = (torch.rand(rows, 1) / 100).bfloat16()
    return to_int8(weight, scale, False, dtype) if form is Form.INT8 else (weight, scale)


def pool(operands: Operands, device: torch.device) -> list[Operands]:
    copies = -(-POOL_BYTES // sum(tensor.nbytes for tensor in operands))
    return [[tensor.to(device, copy=True) for tensor in operands] for _ in range(copies)]


def over(copies: Sequence[Operands], call: Callable[..., object]) -> Work:
    """On a CPU, a run takes the next copy. Elsewhere it replays a graph that takes them all."""
    device = copies[0][0].device
    if device.type == "cpu":
        cycle = itertools.cycle(copies)
        return Work(lambda: call(*next(cycle)), 1)

    def sweep() -> None:
        for operands in copies:
            call(*operands)

    graph = capture(sweep, device)[0]
    graph.operands = sweep  # A graph holds addresses only.
    return Work(graph.replay, len(copies))


def capture(call: Callable[[], Any], device: torch.device) -> tuple[Any, Any]:
    """Return a CUDA or ACL graph of `call`, and the result that a replay fills."""
    runtime = torch.get_device_module(device)
    graph = runtime.NPUGraph() if device.type == "npu" else runtime.CUDAGraph()
    call()  # Compiles and checks its kernels.
    with runtime.graph(graph):
        return graph, call()
