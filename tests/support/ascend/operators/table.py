"""Put each stand-in where vllm-ascend looks for it."""

import functools
import importlib

import torch

from tests.support import npu_double
from tests.support.ascend import compiler
from tests.support.ascend.graphs import launch
from tests.support.ascend.operators import (
    adapters,
    atlas_310p,
    attention,
    compressed,
    delta_net,
    delta_net_310p,
    drafting,
    experts,
    kda,
    kimi_k3,
    latent,
    minimax,
    packaged,
    pooled,
    qwen4,  # noqa: F401
    sampling,  # noqa: F401  It adds its operator as it is imported.
    scatter,
    streams,
)
from tests.support.ascend.runtime import nothing
from vllm_ext_ascend.patching import after_import

_OWN = torch.library.Library("_C_ascend", "FRAGMENT")
# What torch.compile needs to know of an operator.
_SHAPES = {
    "npu_rms_norm": lambda x, *_: (x.new_empty(x.shape), _row_statistics(x)),
    "npu_add_rms_norm": lambda x, *_: (
        x.new_empty(x.shape),
        _row_statistics(x),
        x.new_empty(x.shape),
    ),
    "npu_apply_rotary_pos_emb": lambda q, k, *_, **__: (q.new_empty(q.shape), k.new_empty(k.shape)),
    "npu_swiglu": lambda x, *_: x.new_empty((*x.shape[:-1], x.shape[-1] // 2)),
    "npu_clipped_swiglu": lambda x, **_: x.new_empty((*x.shape[:-1], x.shape[-1] // 2)),
}


def install(npu):
    compiler.install(npu)
    for name in npu_double._OPERATORS:  # Dynamo cannot follow the double's `__getattr__`.
        setattr(npu, name, getattr(npu, name))
    for name, shapes in _SHAPES.items():
        torch.library.register_fake(getattr(npu, name), shapes, allow_override=True)
    for fused in (
        attention.npu_fused_infer_attention_score,
        latent.npu_fused_infer_attention_score_v2,
    ):
        name = fused.__name__
        getattr(npu, name).out = functools.partial(launch, _into, getattr(npu, name))
        setattr(npu, f"_{name}_get_max_workspace", lambda *_, **__: torch.empty(1))
    npu._npu_matmul_add_fp32 = nothing
    npu.empty_with_format = lambda size, dtype, **_: torch.zeros(size, dtype=dtype)
    _OWN.define("device_print(str text) -> ()")
    _OWN.define("device_print_tensor(Tensor x) -> ()")
    # A real operator, since the fusion passes look for it in a graph.
    _OWN.define(
        "npu_add_rms_norm_bias(Tensor x1, Tensor x2, Tensor gamma, Tensor? beta=None, "
        "float epsilon=1e-6) -> (Tensor, Tensor, Tensor)"
    )
    _OWN.impl("npu_add_rms_norm_bias", _counted(npu, npu_add_rms_norm_bias), "CPU")
    torch.library.register_fake("_C_ascend::npu_add_rms_norm_bias", _SHAPES["npu_add_rms_norm"])
    torch.ops._C_ascend.get_physical_device_id = lambda index: index
    for owner, kernels in (
        (npu, atlas_310p.KERNELS),
        (torch.ops._C_ascend, delta_net_310p.KERNELS),
        (torch.ops._C_ascend, (drafting.npu_copy_and_expand_eagle_inputs,)),
        (importlib.import_module("fla_npu.ops.ascendc"), delta_net.KERNELS),
        (importlib.import_module("fla_npu.ops.ascendc"), kda.KERNELS),
        (torch.ops._C_ascend, kimi_k3.KERNELS),
        (torch.ops._C_ascend, minimax.KERNELS),
        (torch.ops._C_ascend, (*scatter.KERNELS, *streams.KERNELS)),
        (torch.ops._C_ascend, (*pooled.KERNELS, *compressed.KERNELS)),
        (torch.ops._C_ascend, (*experts.KERNELS, *adapters.KERNELS, npu_gemma_rms_norm)),
    ):
        for kernel in kernels:
            setattr(owner, kernel.__name__, _counted(npu, kernel))
    after_import("vllm_ascend.ops.kda_state_copy_plan", kimi_k3.copy_states_in_torch)
    if npu.chip != "310P":
        packaged.install(functools.partial(_counted, npu))


def _counted(npu, kernel):
    def counted(*args, **kwargs):
        if torch.compiler.is_compiling():
            return kernel(*args, **kwargs)
        npu.calls.append(kernel.__name__)
        return launch(kernel, *args, **kwargs)

    return counted


def _into(fused, *args, out, workspace=None, **kwargs):
    out[0].copy_(fused(*args, **kwargs)[0].view(out[0].shape))


def _row_statistics(x):
    return x.new_empty((*x.shape[:-1], 1), dtype=torch.float32)


def npu_gemma_rms_norm(x, gamma, epsilon):
    """vllm-ascend's own kernel, which takes a slice, unlike torch_npu's."""
    rstd = (x.float().square().mean(-1, keepdim=True) + epsilon).rsqrt()
    return (x * rstd * (1 + gamma.float())).to(x.dtype), rstd


def npu_add_rms_norm_bias(x, residual, gamma, bias=None, epsilon=1e-6):
    out, rstd, total = torch.ops.npu.npu_add_rms_norm(x, residual, gamma, epsilon)
    return out if bias is None else out + bias, rstd, total
