"""Put the double in place of the device. `import torch` calls `install`, before vLLM loads."""

import contextlib
import importlib
import os

from tests.support import npu_double
from tests.support.ascend import devices, graphs, host_memory, modules, runtime
from vllm_ext_ascend.patching import after_import, wrap

_FOR_EVER = contextlib.ExitStack()
# These refuse a tensor whose device is not named "npu", or take another path for it.
_ASK_THE_DEVICES_NAME = """
    models.qwen4_exp.qsa models.qwen4_exp.hc_fused models.minimax_m3.minimax_m3
    ops.triton.qwen4_exp.qsa ops.triton.qwen4_exp.qsa_compressed_cache ops.triton.qwen4_exp.hc
    ops.triton.qwen4_exp.ple_lookup_quantized patch.worker.patch_mamba_utils
    _310p.ops.fla.chunk_gated_delta_rule
"""


def install():
    npu = _FOR_EVER.enter_context(npu_double.installed(os.environ["NPU_DOUBLE_CHIP"]))
    modules.install(npu)
    runtime.install(npu)
    graphs.install()
    _FOR_EVER.enter_context(devices.OnHost())
    devices.install()
    if npu.chip != "310P":  # It has no Triton.
        from tests.support.ascend import triton_ascend

        _FOR_EVER.enter_context(triton_ascend.interpreted())
    importlib.import_module("tests.support.ascend.operators.table").install(npu)
    after_import("vllm.compilation.wrapper", devices.hide_from_dynamo)
    after_import("vllm_ascend.cpu_binding", _skip("bind_cpus"))
    after_import("vllm_ascend.model_executor.warmup.kernel_warmup", _skip("kernel_warmup"))
    # This one refuses a tensor whose device is not named "npu".
    after_import(
        "vllm_ascend._310p.ops.fla.chunk_gated_delta_rule", _skip("_require_ascend_chunk_ops")
    )
    after_import(
        "vllm_ascend.ops.rotary_embedding", lambda m: wrap(m, "set_cos_and_sin", _as_pinned)
    )
    after_import("vllm_ascend.ops.fused_moe.token_dispatcher", devices.stage_on_host)
    for name in _ASK_THE_DEVICES_NAME.split():
        after_import(f"vllm_ascend.{name}", devices.pass_for_npu)
    after_import("vllm_ascend.models.deepseek_v41.engram.npu", host_memory.install)
    after_import(
        "vllm_ascend.models.qwen4_exp.ple_embedding",
        lambda m: wrap(
            m.AscendPLEHostEmbedding,
            "allocate_embedding_weight",
            host_memory.with_a_numbered_device,
        ),
    )
    after_import("vllm_ext_ascend.kernels.selection", lambda m: _use_npu_kernels(m.PACKAGES))


def _skip(name):
    return lambda module: setattr(module, name, runtime.nothing)


def _as_pinned(original, vllm_config, *args, **kwargs):
    """The Transformers that vllm-ascend pins keeps this attribute, and the tests' own may not."""
    config = vllm_config.model_config.hf_text_config
    if factor := (getattr(config, "rope_parameters", None) or {}).get("partial_rotary_factor"):
        config.partial_rotary_factor = factor
    return original(vllm_config, *args, **kwargs)


def _use_npu_kernels(packages):
    """The double's tensors are CPU tensors."""
    packages["cpu"] = packages["npu"]
