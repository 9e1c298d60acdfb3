"""fp8_int4 through the engine, against Transformers on the decoded weights."""

import collections
import math
import re
import shutil

import pytest
import torch

from tests.support import models, oracle
from tests.support.engine import PROMPTS, next_logits, resident_tensors, run_engine
from tests.support.heads import assert_restricted, ids_of
from vllm_ext_ascend.quantizer.convert import quantize

TOLERANCE = {"float32": 1e-4, "float16": 0.02, "bfloat16": 0.12}


def logits_and_tensors(llm):
    return next_logits(llm), llm.apply_model(resident_tensors)


def assert_right(logits, folder, dtype="float32"):
    expected = oracle.next_logits(folder, PROMPTS)
    torch.testing.assert_close(logits, expected, atol=TOLERANCE[dtype], rtol=0)


def bytes_of_codes(stored):
    """vLLM joins these projections and pads a table to 64 rows. A kernel pads to whole strips."""
    strip = 64 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 16
    rows = collections.Counter()
    for name, tensor in stored.items():
        if tensor.element_size() == 1:
            layer = re.sub(r"\b([qkv]|gate|up|q_a|kv_a)_proj(_with_mqa)?\b", "joined", name)
            step = 16 if tensor.is_floating_point() else 8  # The bytes of 16 columns.
            rows[layer, math.ceil(tensor.shape[1] / step) * step] += len(tensor)
    units = {key: 64 if count == models.VOCAB else strip for key, count in rows.items()}
    return sum(math.ceil(count / units[key]) * units[key] * key[1] for key, count in rows.items())


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("llama", "float32"),
        ("llama", "float16"),
        ("untied_llama", "bfloat16"),
        ("phi3", "float32"),
        ("phi", "float32"),
        ("gemma2", "float32"),
        ("deepseek_v3", "float32"),
        ("qwen3_next", "bfloat16"),
    ],
)
def test_logits_are_right_and_weights_stay_compressed(tiny, name, dtype):
    folder = tiny(name, quantized=True)
    logits, (tensors,) = run_engine(logits_and_tensors, folder, dtype=dtype)
    assert_right(logits, folder, dtype)
    held = sum(math.prod(shape) for kind, shape in tensors.values() if kind == "torch.uint8")
    assert held == bytes_of_codes(oracle.stored_tensors(folder))
    scales = ("weight_scale", "operand_1")
    compressed = {key.rpartition(".")[0] for key in tensors if key.endswith(scales)}
    for key, (kind, shape) in tensors.items():
        if key.rpartition(".")[0] in compressed and len(shape) > 1:
            assert kind == "torch.uint8" or key.endswith(scales)


def test_tensor_parallel(tiny):
    folder = tiny("llama", quantized=True)
    logits, ranks = run_engine(logits_and_tensors, folder, tensor_parallel_size=2, spawn=True)
    assert_right(logits, folder)
    for tensors in ranks:
        assert tensors["model.embed_tokens.weight"] == ("torch.uint8", (160, 128))
        kind, shape = tensors["model.layers.0.mlp.gate_up_proj.operand_0"]
        assert (kind, math.prod(shape)) == ("torch.uint8", 192 * 64)


def test_two_compiled_starts_on_one_cache(tiny, tmp_path):
    """The second has the same path and config.json, but another layout and a compact head."""
    folder = shutil.copytree(tiny("llama", quantized=True), tmp_path / "model")
    options = {"enforce_eager": False, "env": {"VLLM_CACHE_ROOT": str(tmp_path / "cache")}}
    assert_right(run_engine(next_logits, folder, **options), folder)
    shutil.rmtree(folder)
    quantize(str(tiny("llama")), folder, keep=["gate_proj", "up_proj"])
    options["hf_overrides"] = {"ext_ascend": {"labels": ["A", "B"]}}
    logits = run_engine(next_logits, folder, **options)
    assert_restricted(logits, oracle.next_logits(folder, PROMPTS), ids_of("AB"))


def test_checkpoint_without_a_quantization_config(tiny, tmp_path):
    folder = shutil.copytree(tiny("llama", quantized=True), tmp_path / "model")
    models.edit_config(folder, quantization_config=None)
    assert_right(run_engine(next_logits, folder, quantization="fp8_int4"), folder)


def test_unasked_plugin_changes_nothing(tiny):
    with_plugin = run_engine(logits_and_tensors, tiny("llama"))
    without = run_engine(logits_and_tensors, tiny("llama"), env={"VLLM_PLUGINS": ""})
    assert torch.equal(with_plugin[0], without[0])
    assert with_plugin[1] == without[1]
