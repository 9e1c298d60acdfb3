"""What a fork server imports once, for every engine that the tests start.

It loads no general plugin, so a child's environment still chooses them.
"""

import contextlib
import gc
import importlib
import os
import sys

from tests.support.ascend import is_double

os.environ.update(
    VLLM_ENABLE_V1_MULTIPROCESSING="0",
    VLLM_CPU_OMP_THREADS_BIND="nobind",
    VLLM_ALLOW_INSECURE_SERIALIZATION="1",  # For apply_model on workers in other processes.
    VLLM_HOST_IP="127.0.0.1",
    VLLM_NO_USAGE_STATS="1",
    GLOO_SOCKET_IFNAME="lo",
)
os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "fork")
gc.disable()
importlib.import_module("vllm.entrypoints.llm")
if is_double():  # Its patches come before any worker's modules.
    importlib.import_module("vllm.platforms").current_platform.pre_register_and_update()
for name in ("vllm.v1.worker.gpu_worker", "tests.support.models"):
    importlib.import_module(name)
if is_double():
    # vllm-ascend 0.30's MiniMax-M3 would put a stub in its place, on which a forked worker fails.
    importlib.import_module("vllm.model_executor.layers.fused_allreduce_gemma_rms_norm")
    # Its worker asks every module for a name, which makes Transformers' lazy ones import for 1 s.
    for module in [m for name, m in sys.modules.items() if name.startswith("transformers.")]:
        with contextlib.suppress(ImportError):
            hasattr(module, "any_name")
gc.freeze()  # Or each child's collections would walk, and so copy, all of this.
gc.enable()

# vLLM inspects each new model class in a subprocess, which would import everything again.
importlib.import_module("vllm.model_executor.models.registry")._run_in_subprocess = lambda f: f()
