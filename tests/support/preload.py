"""What the fork server imports once, for every engine that the tests start."""

import importlib
import os

os.environ.update(
    VLLM_ENABLE_V1_MULTIPROCESSING="0",
    VLLM_CPU_OMP_THREADS_BIND="nobind",
    VLLM_ALLOW_INSECURE_SERIALIZATION="1",  # For apply_model on workers in other processes.
    VLLM_HOST_IP="127.0.0.1",
    VLLM_NO_USAGE_STATS="1",
    GLOO_SOCKET_IFNAME="lo",
)
for name in ("vllm.entrypoints.llm", "vllm.v1.worker.gpu_worker", "tests.support.models"):
    importlib.import_module(name)

# vLLM inspects each new model class in a subprocess, which would import everything again.
importlib.import_module("vllm.model_executor.models.registry")._run_in_subprocess = lambda f: f()
