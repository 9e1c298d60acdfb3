"""Bad checkpoints and settings stop the engine, by name."""

import shutil

import pytest
import torch

from tests.support import models, oracle
from tests.support.engine import (
    PROMPTS,
    EngineError,
    in_process,
    next_logits,
    run_engine,
    with_engine,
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
    "model.extra.weight .* is surplus": add("model.extra.weight", "model.norm.weight"),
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


def test_head_file_of_another_tokenizer(tiny, tmp_path):
    path = save_published_head(tmp_path / "head", torch.ones(1, 128), [9], labels='["A"]')
    error = start_up_error(tiny("llama"), hf_overrides={"ext_ascend": {"head": path}})
    assert error.match("gives label 'A' the id 9")


def test_labels_need_the_head_tensor(tiny, tmp_path):
    folder = shutil.copytree(tiny("untied_llama"), tmp_path / "model")
    models.edit_tensors(folder, drop("lm_head.weight"))
    assert start_up_error(folder, hf_overrides=LABELS).match("lm_head.weight is missing")


def serve_with_packed_head(folder, overrides):
    from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
    from vllm.model_executor.layers.quantization import register_quantization_config
    from vllm.model_executor.layers.quantization.base_config import QuantizeMethodBase
    from vllm.model_executor.layers.quantization.fp8 import Fp8Config

    class PackedHeadDouble(QuantizeMethodBase):
        """A test double of another method's quantized head."""

        apply = None

        def create_weights(self, layer, *_, **__):
            layer.qweight = torch.nn.Parameter(torch.empty(8), requires_grad=False)

    @register_quantization_config("double")
    class ConfigDouble(Fp8Config):
        get_name = staticmethod(lambda: "double")
        get_supported_act_dtypes = staticmethod(lambda: [torch.float32])

        def get_quant_method(self, layer, prefix):
            if prefix == "lm_head":
                return PackedHeadDouble()
            return UnquantizedLinearMethod() if isinstance(layer, LinearBase) else None

    return with_engine(next_logits, folder, quantization="double", hf_overrides=overrides)


def test_a_quantized_head_needs_a_head_file(tiny, tmp_path):
    folder = shutil.copytree(tiny("untied_llama"), tmp_path / "model")
    rows = oracle.stored_tensors(folder)["lm_head.weight"][[8, 9]]
    models.edit_tensors(folder, lambda t: t.update({"lm_head.qweight": t.pop("lm_head.weight")}))
    with pytest.raises(EngineError, match=r"head is quantized.*vllm-ext-ascend head"):
        in_process(serve_with_packed_head, folder, LABELS)
    overrides = {"ext_ascend": {"head": save_published_head(tmp_path / "head", rows, [8, 9])}}
    logits = in_process(serve_with_packed_head, folder, overrides)
    assert_restricted(logits, oracle.next_logits(tiny("untied_llama"), PROMPTS), [8, 9])
