"""Matmuls to time, as an engine runs them: weights from memory, and launches from a graph."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from vllm_ext_ascend.kernels.ascend.chips import chip
from vllm_ext_ascend.kernels.base import Operands

# Each matmul cycles through this many bytes of weights: more than any last-level cache holds.
POOL_BYTES = 2**29


class Work(NamedTuple):
    run: Callable[[], object]
    calls: int


def usual_dtype(device: torch.device) -> torch.dtype:
    old = (device.type == "npu" and chip() == "310P") or (
        device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0)
    )
    return torch.float16 if old else torch.bfloat16


def pool(prepare: Callable[[], Operands]) -> list[Operands]:
    """Each is prepared anew, since a copy of Ascend's NZ storage would be in another format."""
    first = prepare()
    count = -(-POOL_BYTES // sum(tensor.nbytes for tensor in first))
    return [first, *(prepare() for _ in range(count - 1))]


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
