"""Build and load models on the official wheel, with plain torch for its missing CPU kernels."""

import sys

import torch

from tests.support import engine


def run(job, *arguments, env=None):
    return engine.in_process(_without_kernels, job, arguments, env=env)


def _without_kernels(job, arguments):
    from vllm import triton_utils
    from vllm.model_executor.layers.fused_moe import UnquantizedFusedMoEMethod

    triton_utils.HAS_TRITON = True  # Or the CPU platform refuses to start.
    UnquantizedFusedMoEMethod.process_weights_after_loading = lambda *_: None
    torch._dynamo.config.disable = True
    return job(sys.modules[__name__], *arguments)


def configured(folder, **options):
    return engine.configured(folder, compilation_config={"custom_ops": ["none"]}, **options)


def load_model(config):
    from vllm.model_executor.model_loader import get_model

    return get_model(vllm_config=config)
