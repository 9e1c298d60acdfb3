"""A vLLM worker extension that times the matmuls of one decoding step, without the engine."""

import functools
import json
import statistics
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

from examples.probe import WeightProbe
from vllm_ext_ascend.kernels.cpu.library import load


class StepProbe(WeightProbe):
    @torch.inference_mode()
    def step_seconds(self: Any) -> str:
        """Return JSON: the linears' time in the kernel, their time around it, and the head's."""
        library, inside = load(), [0.0]
        multiply = library.multiply

        def timed(*arguments: object) -> int:
            start = time.perf_counter()
            status = multiply(*arguments)
            inside[0] += time.perf_counter() - start
            return status

        def calls(kind: type, width: str) -> list[Callable[[], object]]:
            layers: list[Any] = [m for m in self.get_model().modules() if isinstance(m, kind)]
            inputs = [torch.randn(1, getattr(m, width)).to(self.model_config.dtype) for m in layers]
            return [
                functools.partial(layer.quant_method.apply, layer, x)
                for layer, x in zip(layers, inputs, strict=True)
            ]

        def sweep(work: list[Callable[[], object]]) -> float:
            start = time.perf_counter()
            for call in work:
                call()
            return time.perf_counter() - start

        eager, head = calls(LinearBase, "input_size"), calls(ParallelLMHead, "embedding_dim")
        served = eager if self.model_config.enforce_eager else list(map(_compiled, eager))
        turns = []
        for _ in range(9):
            inside[0] = 0
            with mock.patch.object(library, "multiply", timed):
                sweep(eager)
            turns.append((inside[0], sweep(served) - inside[0], sweep(head)))
        parts = map(statistics.median, zip(*turns, strict=True))
        return json.dumps(dict(zip(("kernel", "calls", "head"), parts, strict=True)))


def _compiled(call: Callable[[], object]) -> Callable[[], object]:
    """Return the call of the one operator that a compiled model has in this one's place."""
    found = []

    class Recording(TorchDispatchMode):
        def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            if op.namespace == "ext_ascend":
                found.append(functools.partial(op, *args))
            return op(*args, **kwargs or {})

    with mock.patch.object(torch.compiler, "is_compiling", lambda: True), Recording():
        call()
    return found[0] if found else call
