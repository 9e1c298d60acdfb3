"""Every stored tensor reaches a parameter and every parameter is filled, or start-up says why not.

Gemma 4's loader skips whatever it cannot place, so it hides each of these faults.
"""

import re
import shutil

import pytest
import torch

from tests.engine.test_compact_head import warm_up_and_ask
from tests.families import catalog
from tests.layers.test_layouts import CT, assert_serves, decode_after_reload
from tests.layers.test_refusals import drop, refusal
from tests.support import float_layouts, layouts, models, oracle
from tests.support.decoding import assert_decodes_like
from tests.support.engine import PROMPTS, configured, in_process, run_engine
from tests.support.layouts import LINEARS, Spec

LAYER = "model.layers.1"
INT8 = {"quantization": None, "hf_overrides": {"ext_ascend": {"weights": "int8"}}}


@pytest.fixture(scope="module")
def family(tmp_path_factory):
    def save(name):
        catalog.save(name, folder := tmp_path_factory.mktemp("family") / "dense")
        return folder

    return save


def rename(old, new):
    def change(tensors):
        tensors |= {n.replace(old, new): tensors.pop(n) for n in list(tensors) if old in n}

    return change


def add(name):
    return lambda tensors: tensors.update({name: torch.ones(128)})


def without_an_expert(tensors):
    tensors[f"{LAYER}.experts.down_proj"] = tensors[f"{LAYER}.experts.down_proj"][:3]


FAULTS = {
    # From 0.35 this model's loader meets the unknown name itself.
    rf"{LAYER}\.specialists\.\w+(, and leaves .*w13_weight unfilled| is surplus)": rename(
        f"{LAYER}.experts", f"{LAYER}.specialists"
    ),
    rf"a part of {LAYER}\..*w2_weight is missing": without_an_expert,
    rf"a part of {LAYER}\.self_attn\.qkv_proj\.weight is missing": drop("1.self_attn.v_proj"),
    rf"{LAYER}\.mlp\.extra_norm\.weight is surplus": add(f"{LAYER}.mlp.extra_norm.weight"),
}


@pytest.mark.parametrize("message", FAULTS, ids=["renamed", "expert", "projection", "surplus"])
@pytest.mark.parametrize("rounded", [False, True], ids=["awq", "int8"])
def test_a_fault_that_the_loader_hides(family, tmp_path, message, rounded):
    folder = family("gemma4_text with experts")
    if not rounded:
        folder = layouts.save(folder, tmp_path / "model", "awq", {r".*\.o_proj": Spec()})
    models.edit_tensors(folder, FAULTS[message])
    assert refusal(folder, **INT8 if rounded else {}).match(message)


def test_a_bias_is_dropped_only_if_it_is_zero(tiny, tmp_path):
    folder = layouts.save(tiny("untied_llama"), tmp_path / "model", "gptq", Spec())
    models.edit_tensors(folder, add(f"{LAYER}.mlp.down_proj.bias"))
    assert refusal(folder).match(f"{LAYER}.mlp.down_proj.bias is surplus")


def test_tensors_that_are_rightly_unused_on_two_pipeline_ranks(tiny, tmp_path):
    folder = layouts.save(tiny("untied_llama"), tmp_path / "model", "gptq", Spec())
    models.edit_tensors(folder, add(f"{LAYER}.self_attn.rotary_emb.inv_freq"))
    logits, *_ = run_engine(
        warm_up_and_ask, folder, quantization="ext_ascend", pipeline_parallel_size=2
    )
    expected = oracle.next_logits(layouts.decoded(folder), PROMPTS)
    torch.testing.assert_close(logits, expected, atol=1e-3, rtol=0)


def routing_biases(llm):
    def read(model):
        return [p.tolist() for n, p in model.named_parameters() if n.endswith("correction_bias")]

    return llm.apply_model(read)[0]


def test_a_routing_bias_that_vllms_loader_skips(family):
    folder = family("laguna")
    stored = oracle.stored_tensors(folder)[f"{LAYER}.mlp.experts.e_score_correction_bias"]
    assert stored.any()
    assert run_engine(routing_biases, folder, **INT8) == [stored.tolist()]


def test_a_layer_that_vllm_needs_dense_is_expanded_at_each_load(family, tmp_path, capsys):
    """Qwen2-MoE's routers, in columns of another order."""
    dense, other = family("qwen2_moe"), tmp_path / "other"
    models.edit_tensors(shutil.copytree(dense, other), lambda t: [v.neg_() for v in t.values()])
    specs = {r".*\.gate$": Spec(desc_act=True, symmetric=False)}
    first, second = (
        layouts.save(source, tmp_path / f"{source.name}-gptq", "gptq", specs)
        for source in (other, dense)
    )
    decoded = run_engine(decode_after_reload, first, second, quantization="ext_ascend")
    assert_decodes_like(decoded, oracle.transformers_model(layouts.decoded(second)), 0.01)
    assert re.search(r"Layer mlp\.gate: int4.* expanded", capsys.readouterr().out)


def test_an_fp4_layer_is_expanded_with_its_factor(family, tmp_path):
    folder = float_layouts.save(family("qwen2_moe"), tmp_path / "model", "ct-nvfp4", r".*\.gate$")
    assert_serves(folder, "cpu", most=None)


def test_a_loader_that_reorders_rows_leaves_the_order_of_columns(family, tmp_path):
    specs = {r".*\.query_key_value$": Spec(desc_act=True, symmetric=False)}
    assert_serves(
        layouts.save(family("bloom"), tmp_path / "model", "gptq", specs), "cpu", most=None
    )


@pytest.mark.v0_30
def test_mamba_2_on_ranks_that_share_a_group(family, tmp_path):
    specs = {rf"{LINEARS}|.*\.in_proj$": Spec()}
    folder = layouts.save(family("falcon_h1"), tmp_path / "model", CT, specs)
    assert_serves(folder, "cpu", most=None, tensor_parallel_size=2)


def project(folder, x):
    from vllm.model_executor.model_loader import get_model

    with configured(folder, dtype="float16") as config:
        layer = get_model(vllm_config=config).model.layers[1].self_attn.o_proj
        return layer(x)[0], type(layer.quant_method).__name__


def test_a_layer_whose_prefix_is_not_its_name_on_ascend(family, tmp_path):
    """The double has no Mamba-2 kernels, so one layer is called alone."""
    folder = layouts.save(family("falcon_h1"), tmp_path / "model", "awq", Spec())
    x = torch.randn(3, 128).half()
    got, method = in_process(project, folder, x, on="A2")
    weight = oracle.stored_tensors(layouts.decoded(folder))[f"{LAYER}.self_attn.o_proj.weight"]
    torch.testing.assert_close(got.float(), x.float() @ weight.T, atol=0.02, rtol=0)
    assert method == "QuantizedLinearMethod"


def test_a_tower_that_is_turned_off(tiny, tmp_path):
    folder = layouts.save(tiny("qwen3_5"), tmp_path / "model", CT, {r".*\.(qkv|o_proj)$": Spec()})
    assert_serves(folder, "cpu", 0.2, most=None, dtype="bfloat16", language_model_only=True)
