"""What vllm-ascend's graph compiler and fusion passes need of the double.

The compiler is `npugraph_ex`, pure Python from the torch-npu wheel, which `make setup` unpacks.
Each pass traces its patterns as it starts, so even an operator that no model reaches needs shapes.
"""

import contextlib
import functools
import re
from unittest import mock

import torch

from tests.support import npu_double
from vllm_ext_ascend.patching import after_import, wrap

_IN_PLACE = r"func: ((?:scatter_update_?|npu_quant_scatter_)\(.*)"
_ATTENTION = ("npu_fused_infer_attention_score", "npu_fused_infer_attention_score_v2")


def _like(x, dtype=None):
    return x.new_empty(x.shape, dtype=dtype)


def _codes(x):
    return _like(x, torch.int8)


def _steps(x):
    return x.new_empty(x.shape[:-1], dtype=torch.float32)


SHAPES = {
    "npu_add_rms_norm_dynamic_quant": lambda x, *_, **__: (
        *(_codes(x), _codes(x), _like(x)),
        *(_steps(x), _steps(x)),
    ),
    "npu_add_rms_norm_quant": lambda x, *_, **__: (_codes(x), _codes(x), _like(x)),
    "npu_add_rms_norm_cast": lambda x, *_, **__: (
        *(_like(x, torch.float32), _like(x)),
        *(_steps(x)[..., None], _like(x)),
    ),
    "npu_quantize": lambda x, *_, **__: _codes(x),
    "npu_dynamic_quant": lambda x, *_, **__: (_codes(x), _steps(x)),
    "_npu_dtype_cast": _like,
    "npu_transpose_batchmatmul": lambda a, b, **_: a.new_empty(a.shape[1], len(a), b.shape[-1]),
}


def install(npu):
    for name, shapes in SHAPES.items():
        torch.library.register_fake(getattr(npu, name), shapes, allow_override=True)
    for name in ("npu_scatter_nd_update", "npu_quant_scatter"):
        getattr(npu, name)
    for name in _ATTENTION:  # The compiler keeps a table of these, for graphs of its own.
        npu_double.bound(f"_{name}_get_max_workspace")
        npu_double.bound(name).overloadpacket.out = None
    for schema in re.findall(_IN_PLACE, (npu_double.VENDOR / "torch_npu.yaml").read_text()):
        npu_double.LIBRARY.define(schema)
    after_import(
        "vllm_ascend.compilation.graph_fusion_pass_manager",
        lambda module: wrap(module.GraphFusionPassManager, "configure", _with_examples_on_host),
    )


def _with_examples_on_host(original, *args):
    """The passes make their examples on "npu" while they trace, where `OnHost` cannot see it."""

    def on_host(make, *args, device=None, **options):
        return make(*args, device="cpu" if device == "npu" else device, **options)

    with contextlib.ExitStack() as stack:
        for name in ("randn", "empty", "ones", "zeros"):
            stack.enter_context(
                mock.patch.object(torch, name, functools.partial(on_host, getattr(torch, name)))
            )
        return original(*args)
