"""fp8_int4 and the compact head on vllm-ascend's own classes, against Transformers."""

import shutil
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.engine.test_quantized_models import TOLERANCE
from tests.support import models, oracle, wemm
from tests.support.ascend import layers as ascend
from tests.support.engine import PROMPTS, EngineError, run_engine
from tests.support.tokenizer import tiny_tokenizer
from vllm_ext_ascend.quantizer.convert import quantize

FUSED = "npu_weight_quant_batchmatmul"
PROMPT = PROMPTS[1]
INT8_TOLERANCE = 0.06
LABELS = {"hf_overrides": {"ext_ascend": {"labels": ["A", "B", "7"]}}}


class Fills(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.dtypes = set()

    def __torch_dispatch__(self, function, _, args=(), kwargs=None):
        if "fill_" in function.name():
            self.dtypes.add(args[0].dtype)
        return function(*args, **kwargs or {})


def serve(npu, folder, options):
    prompt = torch.tensor(PROMPT)
    with ascend.configured(folder, **options) as config:
        with Fills() as fills:
            model = ascend.load_model(config)
        npu.calls.clear()
        with npu.graph_rules():
            logits = ascend.next_logits(model, config, prompt)
    layers = {
        name: (type(layer).__name__, type(layer.quant_method).__name__, layer.weight.dtype)
        for name, layer in model.named_modules()
        if hasattr(layer, "quant_method") and hasattr(layer, "weight")
    }
    layout = config.model_config.hf_config.ext_ascend_layout
    return SimpleNamespace(
        logits=logits, layers=layers, calls=npu.calls, filled=fills.dtypes, layout=layout
    )


def assert_right(logits, folder, tolerance, tokens=slice(None)):
    (expected,) = oracle.next_logits(folder, [PROMPT])
    torch.testing.assert_close(logits[tokens], expected[tokens], atol=tolerance, rtol=0)


@pytest.mark.parametrize(
    ("chip", "dtype", "fused_calls"),
    # Each of two layers has one int4 and three FP8 products, and the tied head is FP8.
    [("A2", "bfloat16", 4), ("A3", "float16", 4), ("950", "bfloat16", 11), ("310P", "float16", 0)],
)
def test_a_quantized_model(tiny, chip, dtype, fused_calls):
    folder = tiny("llama", quantized=True)
    result = ascend.run(serve, folder, {"dtype": dtype}, chip=chip)
    assert_right(result.logits, folder, TOLERANCE[dtype])
    assert result.calls.count(FUSED) == fused_calls
    assert len(result.layers) == 10
    for kind, method, held in result.layers.values():
        assert (kind[:6], method[:3], held) == ("Ascend", "Fp8", torch.uint8)
    assert chip != "310P" or torch.bfloat16 not in result.filled


def methods(npu, options, *folders):
    found = []
    for folder in folders:
        with ascend.configured(folder, dtype="float16", **options) as config:
            layers = ascend.load_model(config).named_modules()
            found.append({n: type(getattr(m, "quant_method", None)).__name__ for n, m in layers})
    return found


@pytest.mark.parametrize(("chip", "suffix"), [("A2", ""), ("310P", "310")])
def test_skipped_layers_keep_ascends_own_methods(tiny, tmp_path, chip, suffix):
    quantize(str(tiny("qwen3_next")), tmp_path / "model", keep=["o_proj"])
    folders = tiny("qwen3_next"), tmp_path / "model"
    dense, ours = ascend.run(methods, {"load_format": "dummy"}, *folders, chip=chip)
    skipped = {name: method for name, method in ours.items() if not method.startswith("Fp8")}
    assert skipped.items() < dense.items()
    assert skipped["model.layers.1.self_attn.o_proj"] == "AscendUnquantizedLinearMethod"
    assert f"AscendUnquantizedFusedMoEMethod{suffix}" in skipped.values()


def test_wemm_loads(tmp_path):
    wemm.save_dense(tmp_path / "dense")
    wemm.save_published(tmp_path / "dense", tmp_path / "model")
    options = {"runner": "pooling", "quantization": "fp8_int4"}
    (ours,) = ascend.run(methods, options, tmp_path / "model")
    assert ours["language_model.model.embed_tokens"] == "Fp8EmbeddingMethod"
    for name in (
        "language_model.model.layers.0.linear_attn.in_proj_qkvz",
        "visual.blocks.0.attn.qkv",
    ):
        assert ours[name] == "Fp8Int4LinearMethod"


@pytest.mark.parametrize(("name", "chip"), [("llama", "310P"), ("untied_llama", "A2")])
def test_a_compact_head(tiny, name, chip):
    folder = tiny(name, quantized=True)
    result = ascend.run(serve, folder, {"dtype": "float16", **LABELS}, chip=chip)
    tokens = sorted(tiny_tokenizer().convert_tokens_to_ids(["A", "B", "7"]))
    assert result.logits.isfinite().nonzero().flatten().tolist() == tokens
    assert_right(result.logits, folder, TOLERANCE["float16"], tokens)
    assert "lm_head" not in result.layers


def test_the_int8_form(tiny):
    folder = tiny("llama", quantized=True)
    layouts = set()
    for choice, mlp, fused_calls in [("fp8", torch.uint8, 10), ("all", torch.int8, 8)]:
        result = ascend.run(serve, folder, {"dtype": "float16"}, env={"EXT_ASCEND_INT8": choice})
        assert_right(result.logits, folder, INT8_TOLERANCE)
        assert result.calls.count(FUSED) == fused_calls
        assert result.layers["model.layers.0.self_attn.qkv_proj"][2] == torch.int8
        assert result.layers["model.layers.0.mlp.gate_up_proj"][2] == mlp
        layouts.add(result.layout)
    assert len(layouts) == 2, "the compile cache must tell them apart"


def serve_with_a_broken_product(npu, folder):
    npu.npu_weight_quant_batchmatmul = mock.Mock(side_effect=RuntimeError("error 561000"))
    return serve(npu, folder, {"dtype": "float16"})


def test_a_broken_kernel_leaves_the_model_exact(tiny, capsys):
    folder = tiny("llama", quantized=True)
    result = ascend.run(serve_with_a_broken_product, folder, env={"EXT_ASCEND_INT8": "all"})
    assert_right(result.logits, folder, TOLERANCE["float16"])
    assert {held for _, _, held in result.layers.values()} == {torch.uint8}
    log = capsys.readouterr().out
    assert log.count("takes its place: RuntimeError: error 561000") == 2
    assert "o_proj stays exact" in log


def reload_weights(npu, folder, other):
    from vllm.model_executor.model_loader import reload

    with ascend.configured(folder, dtype="float16") as config:
        model = ascend.load_model(config)
        reload.initialize_layerwise_reload(model)
        model.load_weights(oracle.stored_tensors(other).items())
        reload.finalize_layerwise_reload(model, config.model_config)
        return ascend.next_logits(model, config, PROMPT)


def test_the_int8_form_takes_new_weights(tiny, tmp_path):
    models.llama(tmp_path / "dense", seed=1)
    quantize(str(tmp_path / "dense"), tmp_path / "other")
    folders = tiny("llama", quantized=True), tmp_path / "other"
    logits = ascend.run(reload_weights, *folders, env={"EXT_ASCEND_INT8": "all"})
    assert_right(logits, tmp_path / "other", INT8_TOLERANCE)


def test_the_int8_form_is_refused_where_it_has_no_kernel(tiny):
    folder, env = tiny("llama", quantized=True), {"EXT_ASCEND_INT8": "fp8"}
    with pytest.raises(EngineError, match="InputError: EXT_ASCEND_INT8 needs an Ascend A2"):
        ascend.run(serve, folder, {"dtype": "float16"}, chip="310P", env=env)
    with pytest.raises(EngineError, match="EXT_ASCEND_INT8 is for Ascend NPUs only"):
        run_engine(repr, folder, env=env)


def build_latent_projection(npu, folder):
    from vllm.model_executor.layers.linear import ColumnParallelLinear

    with ascend.configured(folder) as config:
        name = "model.layers.0.self_attn.kv_b_proj"
        ColumnParallelLinear(128, 128, quant_config=config.quant_config, prefix=name)


def test_a_quantized_latent_projection_is_refused(tiny, tmp_path):
    def rename(tensors):
        for name in [name for name in tensors if "o_proj" in name]:
            tensors[name.replace("o_proj", "kv_b_proj")] = tensors.pop(name)

    folder = shutil.copytree(tiny("llama", quantized=True), tmp_path / "model")
    models.edit_tensors(folder, rename)
    with pytest.raises(EngineError, match=r"InputError: .*kv_b_proj.* quantize the model again"):
        ascend.run(build_latent_projection, folder)
