"""Bad checkpoints and settings stop the engine, by name."""

import shutil

import pytest
import torch

from tests.support import models, oracle
from tests.support.engine import (
    PROMPTS,
    EngineError,
    next_logits,
    run_engine,
)
from tests.support.heads import assert_restricted, save_published_head

MLP = "model.layers.1.mlp"
LABELS = {"ext_ascend": {"labels": True}}


def drop(*names):
    return lambda tensors: [tensors.pop(name) for name in names]


def replace(change, *names):
    return lambda tensors: tensors.update({name: change(tensors[name]) for name in names})


def add(name, like):
    return lambda tensors: tensors.update({name: tensors[like].clone()})


def with_nan(tensor):
    broken = tensor.float()
    broken.view(-1)[-1] = torch.nan
    return broken.to(tensor.dtype)


def pair(module):
    return f"{module}.weight", f"{module}.weight_scale"


DAMAGE = {
    f"{MLP}.up_proj.weight_scale is missing": drop(f"{MLP}.up_proj.weight_scale"),
    f"{MLP}.up_proj.weight is missing": drop(*pair(f"{MLP}.up_proj")),
    f"{MLP}.down_proj.weight is missing": drop(*pair(f"{MLP}.down_proj")),
    "model.norm.weight is missing": drop("model.norm.weight"),
    "lm_head.weight is missing": drop("lm_head.weight"),
    "model.extra.weight is surplus": add("model.extra.weight", "model.norm.weight"),
    f"{MLP}.down_proj.bias is surplus": add(f"{MLP}.down_proj.bias", "model.norm.weight"),
    f"{MLP}.up_proj.weight holds 384 × 128": replace(
        lambda tensor: tensor.repeat(2, 1), *pair(f"{MLP}.up_proj")
    ),
    "model.norm.weight .* misshapen": replace(lambda tensor: tensor[:5], "model.norm.weight"),
    f"{MLP}.down_proj.weight holds NaN": replace(with_nan, f"{MLP}.down_proj.weight"),
    f"{MLP}.up_proj.weight_scale holds NaN": replace(with_nan, f"{MLP}.up_proj.weight_scale"),
}


def start_up_error(folder, **options):
    with pytest.raises(EngineError) as caught:
        run_engine(next_logits, folder, **options)
    return caught


@pytest.mark.parametrize("message", DAMAGE)
def test_damaged_checkpoint(tiny, tmp_path, message):
    folder = shutil.copytree(tiny("untied_llama", quantized=True), tmp_path / "model")
    models.edit_tensors(folder, DAMAGE[message])
    assert start_up_error(folder).match(message)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"hf_overrides": {"ext_ascend": {"lables": True}}}, "unknown key 'lables'"),
        ({"hf_overrides": {"ext_ascend": {"labels": ["maybe"]}}}, "'maybe' must be one token"),
        ({"enable_lora": True}, "LoRA cannot adapt a compact head"),
        ({"runner": "pooling"}, "needs a generative model"),
        (
            {"speculative_config": {"method": "ngram", "num_speculative_tokens": 2}},
            "cannot verify the drafts of speculative decoding",
        ),
    ],
)
def test_bad_settings(tiny, options, message):
    assert start_up_error(tiny("llama"), **{"hf_overrides": LABELS} | options).match(message)


def test_a_setting_outside_its_key(tiny):
    error = start_up_error(tiny("llama"), hf_overrides={"weights": "int8"})
    assert error.match("weights is a setting of ext_ascend")


def test_head_file_of_another_tokenizer(tiny, tmp_path):
    path = save_published_head(tmp_path / "head", torch.ones(1, 128), [9], labels='["A"]')
    error = start_up_error(tiny("llama"), hf_overrides={"ext_ascend": {"head": path}})
    assert error.match("gives label 'A' the id 9")


def test_labels_need_the_head_tensor(tiny, tmp_path):
    folder = shutil.copytree(tiny("untied_llama"), tmp_path / "model")
    models.edit_tensors(folder, drop("lm_head.weight"))
    assert start_up_error(folder, hf_overrides=LABELS).match("lm_head.weight is missing")


def test_a_quantized_head_is_served_whole_or_with_a_head_file(tiny, tmp_path):
    original = tiny("untied_llama", quantized=True)
    folder = shutil.copytree(original, tmp_path / "model")
    packed = {
        "lm_head.weight": torch.randint(256, (models.VOCAB, 64), dtype=torch.uint8),
        "lm_head.weight_scale": torch.rand(models.VOCAB, 8).bfloat16() / 32,
    }
    models.edit_tensors(folder, lambda tensors: tensors.update(packed))
    expected = oracle.next_logits(folder, PROMPTS)
    torch.testing.assert_close(run_engine(next_logits, folder), expected, atol=1e-4, rtol=0)
    error = start_up_error(folder, hf_overrides=LABELS)
    assert error.match("head is quantized.*vllm-ext-ascend head")
    rows = oracle.stored_tensors(original)["lm_head.weight"][[8, 9]]
    overrides = {"ext_ascend": {"head": save_published_head(tmp_path / "head", rows, [8, 9])}}
    logits = run_engine(next_logits, folder, hf_overrides=overrides)
    assert_restricted(logits, oracle.next_logits(original, PROMPTS), [8, 9])
