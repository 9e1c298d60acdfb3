"""A vLLM worker extension that times the matmuls of one decoding step, without the engine."""

import statistics
import time
from typing import Any

import torch
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

from examples.probe import WeightProbe


class StepProbe(WeightProbe):
    @torch.inference_mode()
    def matmul_seconds(self: Any) -> str:
        calls = [
            (layer, torch.ones(1, width, dtype=self.model_config.dtype))
            for layer in self.get_model().modules()
            if isinstance(layer, LinearBase | ParallelLMHead)
            for width in [getattr(layer, "embedding_dim", None) or layer.input_size]
        ]
        times = []
        for _ in range(9):
            start = time.perf_counter()
            for layer, x in calls:
                layer.quant_method.apply(layer, x)
            times.append(time.perf_counter() - start)
        return str(statistics.median(times))
