"""What the tests of this folder share."""

import functools
import sys

import pytest

from tests.support import ascend
from tests.support.engine import engine_marks

TOLERANCE = {"float16": 0.02, "bfloat16": 0.12}
EXACT = {"EXT_ASCEND_INT8": "none"}
# vLLM's hook takes the word `update` in vllm-ascend's DeepSeek for a change of buffers.
NO_HOOK = {"VLLM_USE_BYTECODE_HOOK": "0"}


def case(on, *values, **options):
    """Parameters for "on, ..., options", named after their values."""
    name = "-".join([on, *map(str, values), *(f"{k}={v}" for k, v in options.items())])
    return pytest.param(on, *values, options, marks=engine_marks(on), id=name)


def on_devices(*values, **options):
    return [case(on, *values, **options) for on in ("cuda", "npu")]


def is_ours(value):
    return type(value).__module__.startswith("vllm_ext_ascend.")


def methods(model):
    """For `apply_model`: each layer's class, and its method's class or "ours"."""
    return {
        name: (type(layer).__name__, "ours" if is_ours(method) else type(method).__name__)
        for name, layer in model.named_modules()
        if (method := getattr(layer, "quant_method", None))
    }


def obey_graph_rules(llm):
    """Let an eager engine's double judge torch's own operators, in our layers and the head."""
    if llm.model_config.enforce_eager and ascend.is_double():
        llm.apply_model(_judge)


def _judge(model):
    def judged(function, *args, **kwargs):
        with sys.modules["torch_npu"].graph_rules():
            return function(*args, **kwargs)

    for layer in model.modules():
        if is_ours(getattr(layer, "quant_method", None)):
            layer.forward = functools.partial(judged, layer.forward)
    model.compute_logits = functools.partial(judged, model.compute_logits)


def assert_graphs_ran(decoded, on, options):
    if on in ascend.CHIPS:
        assert bool(decoded.activity["replays"]) == options.get("graphs", False)
        assert decoded.activity["waits"] == []
