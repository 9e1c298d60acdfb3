"""A test double of an engine on an H100, in which to rehearse the `cuda` tests with no GPU.

The plugin plans and chooses kernels as it would there, over `gpu_double.py`. The rest is vLLM's CPU
engine: its attention, its dense layers and its cache.
"""

import functools
import os
from unittest import mock

import pytest
import torch

VARIABLE = "GPU_DOUBLE"


def is_double(on="cuda"):
    return on == "cuda" and os.getenv(VARIABLE) == "1"


def is_hopper():
    return is_double() or torch.cuda.get_device_capability()[0] == 9


def needs_a_real_one(on, reason):
    if is_double(on):
        pytest.skip(f"the double of a GPU cannot run this: {reason}")


def install():
    """For the rest of the process, and for the workers that it forks."""
    from vllm.model_executor.layers.fused_moe.modular_kernel import FusedMoEKernelModularImpl
    from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
    from vllm.platforms import PlatformEnum, current_platform

    from tests.support import gpu_double
    from vllm_ext_ascend.cache import lifecycle
    from vllm_ext_ascend.kernels import selection
    from vllm_ext_ascend.kernels.cuda.vllm_kernel import Vllm
    from vllm_ext_ascend.layers import claim, config, device, methods
    from vllm_ext_ascend.layers.experts.fused import FusedExperts

    gpu_double.supply(90)
    selection.PACKAGES["cpu"] = selection.PACKAGES["cuda"]
    torch.cuda.mem_get_info = lambda: (80 * 2**30,) * 2
    for module in (claim, config, lifecycle):
        module.this_device = lambda _: device.this_device("cuda")

    def posing(function):
        """vLLM's selectors must see a GPU, and the rest of vLLM must not."""

        @functools.wraps(function)
        def posed(*arguments, **options):
            with mock.patch.object(type(current_platform), "_enum", PlatformEnum.CUDA):
                return function(*arguments, **options)

        return posed

    for owner, name in (
        (Vllm, "prepare"),
        (methods, "_experts_method"),
        (FusedExperts, "process_weights_after_loading"),
        (MoERunner, "_select_forward"),
        (FusedMoEKernelModularImpl, "_allocate_buffers"),
    ):
        setattr(owner, name, posing(getattr(owner, name)))
    limits = Vllm.limits.__func__
    Vllm.limits = classmethod(posing(lambda *arguments: list(limits(*arguments))))
