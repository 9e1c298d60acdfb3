"""Engines in the benchmark's own process, so that several can take turns."""

import os
from typing import Any

os.environ.update(
    VLLM_ENABLE_V1_MULTIPROCESSING="0",
    VLLM_USE_V2_MODEL_RUNNER="0",
    VLLM_CPU_OMP_THREADS_BIND="nobind",
    VLLM_LOGGING_LEVEL="ERROR",
    VLLM_HOST_IP="127.0.0.1",
    VLLM_NO_USAGE_STATS="1",
    TORCH_COMPILE_DISABLE="1",
)
_OPTIONS: dict[str, Any] = {
    "dtype": "bfloat16",
    "enforce_eager": True,
    "max_model_len": 256,
    "max_num_batched_tokens": 256,
    "max_num_seqs": 1,
    "kv_cache_memory_bytes": 2**28,
    "enable_prefix_caching": False,
}


def start(model: str, **options: Any) -> Any:
    from vllm import LLM

    return LLM(model, **_OPTIONS | options)
