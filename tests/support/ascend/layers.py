"""Run jobs on the real classes of vllm-ascend, on CPU tensors.

    def job(npu, folder):                       # `npu` is the double of `npu_double`
        with ascend.configured(folder, dtype="bfloat16") as config:   # any `vllm.LLM` options
            model = ascend.load_model(config)   # or build single layers, or a proposer
            return ascend.next_logits(model, config, [5, 6, 7]), npu.calls

    logits, calls = ascend.run(job, folder, chip="A2")

`run` forks a process whose platform is `NPUPlatform`, with vllm-ascend's patches applied and its
layers registered. A job imports `vllm_ascend` inside its body. Only the device is replaced:
`torch_npu` by the double, the other device modules by mocks, HCCL by Gloo on one rank, and, in
`next_logits`, the attention and rotary kernels by plain torch. Triton kernels cannot run.
`ops.linear` takes the chip's routes, so the double records its calls too.
"""

import contextlib
import importlib.machinery
import os
import sys
import tempfile
import types
from unittest import mock

import pytest
import torch

from tests.support import npu_double
from tests.support.engine import in_process

_BUILDS = {"A2": "A2", "A3": "A3", "950": "A5", "310P": "_310P"}
# SciPy is imported for a kind of attention that no test reaches.
_MOCKED = ("torch_npu.", "acl.", "fla_npu.", "mooncake.", "scipy.")


def run(job, *arguments, chip="A2", env=None):
    """Return `job(npu, *arguments)` from a new process. An error arrives as `EngineError`."""
    npu_double.schemas()
    if torch.accelerator.is_available():
        pytest.skip("the Ascend classes are tested on a machine with no device")
    return in_process(_on_ascend, job, chip, arguments, env=env)


@contextlib.contextmanager
def configured(folder, **options):
    """Yield the current `VllmConfig`, as vllm-ascend's platform and worker leave it."""
    from vllm import distributed
    from vllm.config import set_current_vllm_config
    from vllm.engine.arg_utils import EngineArgs
    from vllm_ascend.ascend_config import init_ascend_config
    from vllm_ascend.distributed.parallel_state import init_ascend_model_parallel
    from vllm_ascend.utils import register_ascend_customop

    options = {"enforce_eager": True, "max_model_len": 128, "max_num_seqs": 8} | options
    config = EngineArgs(str(folder), **options).create_engine_config()
    with set_current_vllm_config(config), tempfile.TemporaryDirectory() as scratch:
        register_ascend_customop(config)
        init_ascend_config(config)
        if not distributed.model_parallel_is_initialized():
            distributed.init_distributed_environment(1, 0, f"file://{scratch}/store", 0, "gloo")
            distributed.ensure_model_parallel_initialized(1, 1)
            init_ascend_model_parallel(config.parallel_config, config.engram_config)
        yield config


def load_model(config):
    from vllm.model_executor.model_loader import get_model

    return get_model(vllm_config=config)


@torch.inference_mode()
def next_logits(model, config, prompt):
    """Return the logits after one prompt, for a model of plain attention layers."""
    from vllm.forward_context import set_forward_context

    use_plain_attention(model)
    with set_forward_context(None, config, num_tokens=len(prompt)):
        hidden = model(torch.as_tensor(prompt), torch.arange(len(prompt)), None)
        return model.compute_logits(hidden[-1:])[0].float()


def use_plain_attention(model):
    """Put plain torch in place of the attention and rotary kernels, for one whole prompt."""
    from vllm.model_executor.layers.attention import Attention
    from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding

    for module in model.modules():
        if isinstance(module, Attention):
            module.forward = types.MethodType(_attend, module)
        elif isinstance(module, RotaryEmbedding):
            module.forward = module.forward_native


def _attend(layer, *inputs):
    heads = (x.unflatten(-1, (-1, layer.head_size)).transpose(0, 1).float() for x in inputs)
    out = torch.nn.functional.scaled_dot_product_attention(
        *heads, is_causal=True, scale=layer.impl.scale, enable_gqa=True
    )
    return out.transpose(0, 1).flatten(1).to(inputs[0].dtype)


def _on_ascend(job, chip, arguments):
    with npu_double.installed(chip) as npu, tempfile.TemporaryDirectory() as logs:
        os.environ["TORCH_COMPILE_DISABLE"] = "1"
        torch._dynamo.config.disable = True
        _replace_device(npu)
        _become_ascend(logs)
        return job(npu, *arguments)


class _DeviceModules:
    """An importer that answers with a mock for each module that needs CANN."""

    def find_spec(self, name, *_):
        if f"{name}.".startswith(_MOCKED):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return mock.MagicMock(name=spec.name, __spec__=spec, __path__=[])

    def exec_module(self, module):
        pass


def _replace_device(npu):
    from vllm.utils import torch_utils

    importlib.import_module("numba")  # Before it can find a mock of SciPy.

    sys.meta_path.append(_DeviceModules())
    sys.path.append(str(npu_double.VENDOR))
    sys.modules["vllm_ascend._build_info"] = types.SimpleNamespace(
        __device_type__=_BUILDS[npu.chip]
    )
    runtime = mock.MagicMock(get_soc_version=npu.npu.get_soc_version, NPUGraph=object)
    runtime.is_available.return_value = False
    runtime.current_device.return_value = "cpu"
    torch.npu = npu.npu = sys.modules["torch.npu"] = runtime
    torch.Tensor.npu = torch.Tensor.cpu
    npu.float4_e2m1fn_x2, npu.float8_e8m0fnu, npu.hifloat8 = 296, 293, 290
    npu._C = importlib.import_module("torch_npu._C")
    register = torch_utils.direct_register_custom_op
    torch_utils.direct_register_custom_op = lambda *args, **kwargs: register(
        *args, **kwargs | {"dispatch_key": "CPU"}
    )
    # vllm-ascend's own extension, and two of its kernels.
    for name in ("vllm_ascend_C", "meta_registration"):
        sys.modules[f"vllm_ascend.{name}"] = mock.MagicMock(name=name)
    own = torch.ops._C_ascend
    own.npu_gemma_rms_norm = npu.npu_gemma_rms_norm
    own.npu_add_rms_norm_bias = lambda x, residual, gamma, bias, epsilon: npu.npu_add_rms_norm(
        x, residual, gamma, epsilon
    )


def _become_ascend(logs):
    from vllm.platforms import current_platform
    from vllm_ascend import logger, utils
    from vllm_ascend.platform import NPUPlatform

    # The fork server has imported vLLM, whose modules all hold this one object.
    current_platform.__class__ = NPUPlatform
    NPUPlatform.device_type = "cpu"
    NPUPlatform.is_pin_memory_available = staticmethod(lambda: False)
    logger._LOG_DIR = logs
    NPUPlatform.pre_register_and_update()
    utils.adapt_patch()
