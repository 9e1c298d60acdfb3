"""What `quantize` makes of incomplete and of cluttered folders."""

import json

import pytest
import torch
import transformers
from safetensors import safe_open

from tests.cli.conftest import FP8_INT4
from tests.quantizer import families
from tests.support import float_layouts, layouts, models, oracle
from vllm_ext_ascend.quantizer import source as source_module

INDEX = "model.safetensors.index.json"


def drop(folder, part):
    models.edit_tensors(folder, lambda found: [found.pop(n) for n in list(found) if part in n])


@pytest.mark.parametrize("scheme", ["fp8_int4", "w4a16"])
@pytest.mark.parametrize(
    ("name", "part", "named"),
    [
        ("llama", "layers.1.", "model.layers.1."),
        ("llama", "0.mlp.up_proj.bias", "model.layers.0.mlp.up_proj.bias"),
        ("untied_llama", "lm_head", "lm_head.weight"),
        ("gemma3", "multi_modal_projector", "multi_modal_projector"),
        ("mixtral", ".experts.3.", "block_sparse_moe.experts.3.w1.weight"),
        ("mixtral", "1.block_sparse_moe.experts.0.w3", "1.block_sparse_moe.experts.0.w3.weight"),
        ("deepseek_v3", "up_proj", "up_proj"),
        ("qwen3_next", "mtp.layers.0.mlp.experts.3.", "mtp.layers.0.mlp.experts.3."),
        ("longcat", "1.mlp.experts.5.", "model.layers.1.mlp.experts.5."),
        ("granite", "1.block_sparse_moe.output_linear", "1.block_sparse_moe.experts.down_proj"),
    ],
)
def test_a_missing_part_is_named(cli, dense, out, name, part, named, scheme):
    drop(source := dense(name), part)
    error = cli("quantize", source, "-o", out, "--scheme", scheme, fails=True)
    assert named in error
    assert "is missing" in error
    assert not out.exists()


@pytest.mark.parametrize(
    ("part", "named"),
    [("layers.1.", "model.layers.1 is"), (".experts.3.", "experts.3.w1.weight is")],
)
def test_a_missing_part_of_an_unknown_model(cli, dense, out, part, named):
    models.edit_config(source := dense("mixtral"), model_type="new", architectures=["New"])
    drop(source, part)
    assert named in cli("quantize", source, "-o", out, fails=True)


def test_a_tensor_that_transformers_splits_fills_each_part(cli, tmp_path, out):
    shapes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
    config = transformers.NomicBertConfig(**shapes, num_hidden_layers=1, vocab_size=models.VOCAB)
    models.save(transformers.NomicBertModel, config, tmp_path / "in")
    cli("quantize", tmp_path / "in", "-o", out, *FP8_INT4)
    assert oracle.stored_tensors(out)["encoder.layers.0.attn.Wqkv.weight"].dtype == torch.uint8


def test_a_model_with_code_and_names_of_its_own(cli, dense, out):
    models.edit_config(source := dense("llama"), auto_map={"AutoModel": "own.Model"})
    (source / "own.py").write_text("raise SystemExit('remote code ran')")
    models.edit_tensors(
        source, lambda t: t.update({n.replace("mlp", "ffn"): t.pop(n) for n in [*t]})
    )
    assert "told apart by name" in cli("quantize", source, "-o", out)
    assert (out / "own.py").exists()


def test_a_missing_shard_with_no_index(cli, dense, out):
    source = dense("llama")
    (source / INDEX).unlink()
    (shard := max(source.glob("*.safetensors"))).unlink()
    assert f"{shard.name} is missing" in cli("quantize", source, "-o", out, fails=True)


def test_a_fused_tensor_that_lacks_an_expert(cli, dense, out):
    name = "model.layers.0.block_sparse_moe.input_linear.weight"
    models.edit_tensors(source := dense("granite"), lambda t: t.update({name: t[name][:3]}))
    assert f"{name} is (3, 384, 128)" in cli("quantize", source, "-o", out, fails=True)


def test_absent_keys_take_the_familys_defaults(cli, tmp_path, out):
    """Gemma 2 is tied and has 26 layers, unless its config says otherwise."""
    shapes = models.SMALL | {"num_hidden_layers": 27, "hidden_size": 32, "intermediate_size": 32}
    source = tmp_path / "in"
    models.save(transformers.Gemma2ForCausalLM, transformers.Gemma2Config(**shapes), source)
    models.edit_config(source, tie_word_embeddings=None, num_hidden_layers=None, layer_types=None)
    table = "model.embed_tokens.weight"
    models.edit_tensors(source, lambda t: t.update({"lm_head.weight": t[table].clone()}))
    cli("quantize", source, "-o", out, *FP8_INT4)
    stored = oracle.stored_tensors(out)
    assert "lm_head.weight" not in stored
    dtypes = [stored[f"model.layers.{n}.mlp.up_proj.weight"].dtype for n in (25, 26)]
    assert dtypes == [torch.uint8, torch.bfloat16]


@pytest.mark.parametrize(("width", "dtype"), [(4304, torch.bfloat16), (128, torch.uint8)])
def test_a_vision_mlp_is_compressed_where_vllm_can_build_it_so(cli, tmp_path, out, width, dtype):
    families.gemma3(tmp_path / "in", width)
    cli("quantize", tmp_path / "in", "-o", out, *FP8_INT4)
    stored = oracle.stored_tensors(out)
    assert [t.dtype for name, t in stored.items() if name.endswith("0.mlp.fc1.weight")] == [dtype]


@pytest.mark.parametrize("indexed", [True, False])
def test_only_the_models_own_files_are_copied(cli, dense, out, indexed):
    source = dense("mistral")
    clutter = {families.CONSOLIDATED, "params.json", "tokenizer.model.v3"}
    expected = {path.name for path in source.iterdir()} - clutter | {"README.md", "LICENSE.txt"}
    clutter |= {"train.jsonl", "train.py", "adapter_config.json"}
    for name in ("train.jsonl", "train.py", "adapter_config.json", "LICENSE.txt"):
        (source / name).write_text("{}")
    if not indexed:
        (source / INDEX).unlink()
    report = cli("quantize", source, "-o", out)
    assert {path.name for path in out.iterdir()} == expected
    assert ", ".join(sorted(clutter)) in report


def test_files_that_the_config_names_are_copied(cli, dense, out, tmp_path):
    source = dense("llama")
    (source / "heads").mkdir()
    (source / "heads" / "yes.safetensors").write_text("a head")
    (tmp_path / "ids.safetensors").write_text("a draft vocabulary")
    named = {"head": "heads/yes.safetensors", "draft_vocab": "../ids.safetensors"}
    heads = {"in/side": "heads/yes.safetensors", "out/side": "../ids.safetensors"}
    models.edit_config(source, ext_ascend=named | {"heads": heads})
    assert "Not copied" not in cli("quantize", source, "-o", out)
    settings = json.loads((out / "config.json").read_text())["ext_ascend"]
    assert [(out / settings[key]).read_text() for key in named] == ["a head", "a draft vocabulary"]
    copies = [(out / settings["heads"][name]).read_text() for name in heads]
    assert copies == ["a head", "a draft vocabulary"]
    assert ".." not in str(settings)
    (source / named["head"]).unlink()
    assert named["head"] in cli("quantize", source, "-o", tmp_path / "again", fails=True)


def test_a_folder_of_heads_is_copied_unless_it_lies_outside(cli, dense, out, tmp_path):
    source = dense("llama")
    (source / "heads").mkdir()
    models.edit_config(source, ext_ascend={"heads": "heads"})
    assert "heads, which is empty" in cli("quantize", source, "-o", out, fails=True)
    (source / "heads" / "yes.safetensors").write_text("a head")
    cli("quantize", source, "-o", out)
    assert (out / "heads" / "yes.safetensors").read_text() == "a head"
    (source / "heads").rename(tmp_path / "mounted")
    models.edit_config(source, ext_ascend={"heads": "../mounted"})
    cli("quantize", source, "-o", again := tmp_path / "elsewhere" / "again")
    settings = json.loads((again / "config.json").read_text())["ext_ascend"]
    assert settings == {"heads": str(tmp_path / "mounted")}


def test_each_shard_is_opened_once(cli, dense, out, monkeypatch):
    opened = []

    def counting(path, *arguments, **options):
        opened.append(path)
        return safe_open(path, *arguments, **options)

    monkeypatch.setattr(source_module, "safe_open", counting)
    cli("quantize", source := dense("llama"), "-o", out)
    assert sorted(opened) == sorted(source.glob("*.safetensors"))


@pytest.mark.parametrize("kind", float_layouts.KINDS)
def test_fp8_and_fp4_give_what_their_values_give(cli, dense, out, tmp_path, kind):
    source = float_layouts.save(dense("deepseek_v3"), tmp_path / "source", kind, block=(32, 64))
    scales = {"model.layers.0.self_attn.k_scale": torch.ones(())}
    models.edit_tensors(source, lambda tensors: tensors.update(scales))
    twin = layouts.decoded(source)
    stored = oracle.stored_tensors(source)
    encoded = {name.rpartition(".")[0] for name in stored if "weight_scale" in name}
    names = [f"{module}.weight" for module in encoded]
    models.edit_tensors(twin, lambda t: t.update({name: t[name].bfloat16() for name in names}))
    assert "The source is in FP" in cli("quantize", source, "-o", out)
    cli("quantize", twin, "-o", tmp_path / "expected")
    ours, expected = families.decoded(out), families.decoded(tmp_path / "expected")
    assert ours.keys() == expected.keys()
    for name, tensor in expected.items():
        assert (ours[name] - tensor).norm() <= 0.002 * tensor.norm(), name
    assert families.read_config(out) == families.read_config(tmp_path / "expected")
    assert not (out / "hf_quant_config.json").exists()


def test_a_source_in_fp8_is_calibrated(cli, dense, out, tmp_path):
    source = float_layouts.save(dense("llama"), tmp_path / "source")
    options = ["--scheme", "w4a8", "--calibration-tokens", 64]
    assert "64 tokens of its own text" in cli("quantize", source, "-o", out, *options)


def test_a_source_in_integers_is_refused(cli, dense, out, tmp_path):
    cli("quantize", dense("llama"), "-o", tmp_path / "int8")
    assert "already quantized" in cli("quantize", tmp_path / "int8", "-o", out, fails=True)
