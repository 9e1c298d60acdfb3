"""The compact head through the engine."""

import shutil

import pytest
import torch

from tests.support import models, oracle
from tests.support.engine import (
    PROMPTS,
    in_process,
    next_logits,
    resident_tensors,
    run_engine,
    with_engine,
)
from tests.support.heads import DEFAULT_LABELS, assert_restricted, ids_of, save_published_head

LABELS = {"ext_ascend": {"labels": True}}
IDS = ids_of(DEFAULT_LABELS)


def logits_and_tables(llm):
    """Return the logits, and for each rank the names of its vocabulary-sized tensors."""
    sizes = {models.VOCAB, 320, 160}
    ranks = llm.apply_model(resident_tensors)
    tables = [[n for n, (_, shape) in r.items() if shape[:1] and shape[0] in sizes] for r in ranks]
    return next_logits(llm), tables


@pytest.mark.parametrize(
    ("name", "quantized", "dtype"),
    [
        ("untied_llama", False, "float32"),
        ("llama", True, "float32"),
        ("phi", False, "float32"),
        ("gemma2", False, "float32"),
        ("gemma2", True, "float32"),
        ("qwen3_next", False, "bfloat16"),
        ("qwen3_5", False, "bfloat16"),
    ],
)
def test_label_logits_are_the_full_heads(tiny, name, quantized, dtype):
    folder = tiny(name, quantized)
    logits, (tables,) = run_engine(logits_and_tables, folder, hf_overrides=LABELS, dtype=dtype)
    if dtype == "float32":
        assert_restricted(logits, oracle.next_logits(folder, PROMPTS), IDS)
    else:  # The same engine, so that only the head's own rounding differs.
        assert_restricted(logits, run_engine(next_logits, folder, dtype=dtype), IDS, 2**-6)
    assert tables
    assert all("embed_tokens" in table for table in tables)


def test_listed_labels_in_config_json(tiny, tmp_path):
    folder = shutil.copytree(tiny("llama"), tmp_path / "model")
    models.edit_config(folder, ext_ascend={"labels": ["yes", "no"]})
    expected = oracle.next_logits(folder, PROMPTS)
    assert_restricted(run_engine(next_logits, folder), expected, ids_of(["yes", "no"]))


def test_tensor_parallel_with_labels_in_both_shards(tiny):
    folder = tiny("llama", quantized=True)
    assert min(IDS) < 160 < max(IDS)
    logits = run_engine(next_logits, folder, hf_overrides=LABELS, tensor_parallel_size=2)
    assert_restricted(logits, oracle.next_logits(folder, PROMPTS), IDS)


def warm_up(worker):
    worker.model_runner.profile_run()


def warm_up_and_ask(llm):
    """An eager CPU engine skips the warm-up that later stages need."""
    llm.collective_rpc(warm_up)
    return logits_and_tables(llm)


def test_pipeline_parallel_leaves_no_table_on_the_last_stage(tiny):
    folder = tiny("llama", quantized=True)
    logits, (first, last) = run_engine(
        warm_up_and_ask, folder, hf_overrides=LABELS, pipeline_parallel_size=2
    )
    assert_restricted(logits, oracle.next_logits(folder, PROMPTS), IDS)
    assert first
    assert not last


def expected_with_rows(folder, rows, ids):
    backbone = oracle.transformers_model(folder).model
    with torch.no_grad():
        hidden = torch.stack([backbone(torch.tensor([p]))[0][0, -1] for p in PROMPTS])
    full = torch.zeros(len(PROMPTS), models.VOCAB)
    full[:, ids] = hidden @ rows.float().T
    return full


def test_published_file_and_launch_line_on_a_quantized_backbone(tiny, tmp_path):
    folder, ids = tiny("llama", quantized=True), [299, 7, 150]
    rows = torch.randn(3, 128, generator=torch.Generator().manual_seed(0)).bfloat16() / 8
    path = save_published_head(tmp_path / "head.safetensors", rows, ids)
    env = {"VLLM_PLUGINS": "jev_linear", "JEV_LINEAR_HEAD": path}
    logits = run_engine(next_logits, folder, env=env)
    assert_restricted(logits, expected_with_rows(folder, rows, ids), ids)


def reload_and_ask(llm, folder):
    llm.collective_rpc("reload_weights", kwargs={"weights_path": str(folder)})
    return next_logits(llm)


@pytest.mark.parametrize("case", ["tied FP8", "untied", "file"])
def test_reload(tiny, tmp_path, case):
    from vllm_ext_ascend.quantizer.convert import quantize

    name, other = "llama" if case == "tied FP8" else "untied_llama", tmp_path / "other"
    getattr(models, name)(tmp_path / "dense", seed=1)
    quantize(str(tmp_path / "dense"), other)
    overrides, ids, expected = LABELS, IDS, oracle.next_logits(other, PROMPTS)
    if case == "file":
        rows, ids = torch.eye(128)[:2].contiguous(), [9, 8]
        overrides = {"ext_ascend": {"head": save_published_head(tmp_path / "head", rows, ids)}}
        expected = expected_with_rows(other, rows, ids)
    logits = run_engine(reload_and_ask, tiny(name, True), other, hf_overrides=overrides)
    assert_restricted(logits, expected, ids)


def trace_logits(model):
    """Fake tensors hold no values, so reading one on the host raises."""
    from torch._subclasses import FakeTensorMode

    with FakeTensorMode(allow_non_fake_inputs=True):
        return tuple(model.compute_logits(torch.empty(3, 128)).shape)


def trace(llm):
    return llm.apply_model(trace_logits)


def test_scoring_never_reads_a_value_on_the_host(tiny):
    assert run_engine(trace, tiny("gemma2"), hf_overrides=LABELS) == [(3, models.VOCAB)]


def register_rival():
    from vllm import ModelRegistry
    from vllm.model_executor.models.llama import LlamaForCausalLM

    class VendorDouble(LlamaForCausalLM):
        """A test double of a class that another plugin registers."""

    ModelRegistry.register_model("LlamaForCausalLM", VendorDouble)


def serve_with_rival(folder, rival_first):
    from vllm.plugins import load_general_plugins

    steps = [register_rival, load_general_plugins]
    for step in steps if rival_first else reversed(steps):
        step()
    return with_engine(logits_and_class, folder, hf_overrides=LABELS)


def logits_and_class(llm):
    return next_logits(llm), llm.apply_model(lambda model: type(model).__name__)


@pytest.mark.parametrize("rival_first", [True, False])
def test_another_plugins_class_keeps_its_name(tiny, rival_first):
    logits, names = in_process(serve_with_rival, tiny("llama"), rival_first)
    assert names == ["VendorDouble"]
    assert_restricted(logits, oracle.next_logits(tiny("llama"), PROMPTS), IDS)


def test_lora_on_other_layers_is_allowed(tiny):
    lora = {"enable_lora": True, "lora_target_modules": ["o_proj"], "dtype": "bfloat16"}
    logits = run_engine(next_logits, tiny("llama", True), hf_overrides=LABELS, **lora)
    assert_restricted(logits, oracle.next_logits(tiny("llama", True), PROMPTS), IDS, 0.12)
