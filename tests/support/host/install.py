"""Put the double in place. `import torch` calls `install`, before vLLM loads."""

import contextlib
import importlib
import os

import torch

from tests.support import host
from vllm_ext_ascend.patching import after_import

_FOR_EVER = contextlib.ExitStack()
_START_METHOD = "VLLM_WORKER_MULTIPROC_METHOD"


def install():
    if not host.is_double():  # The double of an NPU inherits this entry point.
        return
    # The stand-ins are for vLLM's AVX2 build. Wider instructions would select other operators.
    for name in ("_is_avx512_supported", "_is_avx512_bf16_supported", "_is_amx_tile_supported"):
        setattr(torch.cpu, name, lambda: False)
    after_import("vllm.platforms.cpu", _supply_operators)
    after_import("vllm.triton_utils", _interpret_triton)


def _supply_operators(cpu):
    for name in ("layers", "attention", "delta_net"):
        importlib.import_module(f"tests.support.host.{name}")
    update = cpu.CpuPlatform.check_and_update_config

    def update_for_tests(config):
        config.kernel_config.enable_jit_warmup = False  # The interpreter compiles nothing.
        start = os.getenv(_START_METHOD, "spawn")
        update(config)
        os.environ[_START_METHOD] = start  # It asks for new processes, which take long to import.

    cpu.CpuPlatform.check_and_update_config = staticmethod(update_for_tests)
    cpu.CpuPlatform.import_kernels = staticmethod(lambda: None)


def _interpret_triton(_):
    from triton.runtime.interpreter import interpreter_builder

    from tests.support import triton_host

    object.__setattr__(interpreter_builder.options, "sanitize_overflow", False)  # Slow.
    _FOR_EVER.enter_context(triton_host.interpreted())
