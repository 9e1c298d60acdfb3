"""Sound checkpoints that neither vLLM nor vllm-ascend loads, each against its decoded twin."""

import json
import re
import shutil

import pytest
import torch
import transformers
from safetensors.torch import save_file

from tests.families import catalog, checkpoints
from tests.layers.test_experts import EXPERTS
from tests.layers.test_layouts import CT
from tests.support import float_layouts, layouts, models, oracle
from tests.support.engine import PROMPTS, next_logprobs, run_engine
from tests.support.layouts import LINEARS, Spec
from vllm_ext_ascend.planning.chips import Device
from vllm_ext_ascend.planning.loader import choose_loader
from vllm_ext_ascend.planning.stored import read_stored
from vllm_ext_ascend.settings import Settings

ROUNDED = 0.05  # An A2 holds FP8 as rotated int8.
_MISTRAL = {
    **{"model.layers": "layers", "self_attn": "attention", "mlp": "feed_forward"},
    **{f"{part}_proj": f"w{part}" for part in "qkvo"},
    **{"gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"},
    **{"input_layernorm": "attention_norm", "post_attention_layernorm": "ffn_norm"},
    **{"model.embed_tokens": "tok_embeddings", "lm_head": "output", "model.norm": "norm"},
    **{"weight_scale": "qscale_weight", "input_scale": "qscale_act"},
}


def assert_like_its_twin(folder, on, tolerance=0.005, **options):
    """With no flag."""
    got = run_engine(next_logprobs, folder, on=on, skip_tokenizer_init=True, **options)
    expected = oracle.next_logits(layouts.decoded(folder), PROMPTS).log_softmax(-1)
    centred = [each - each.mean(-1, keepdim=True) for each in (got, expected)]
    assert (centred[0] - centred[1]).norm() < tolerance * centred[1].norm()


def loader_of(folder, chip):
    return choose_loader(read_stored(str(folder)), Device("npu", ascend=chip), Settings())


def edit_quantization(folder, change):
    config = json.loads((folder / "config.json").read_text())["quantization_config"]
    change(config)
    models.edit_config(folder, quantization_config=config)


@pytest.fixture(scope="module")
def mistral(tmp_path_factory):
    """As Mistral publishes FP8: its own files, and beside them those of Transformers."""
    root = tmp_path_factory.mktemp("mistral")
    config = transformers.MistralConfig(**models.SMALL, sliding_window=None)
    models.save(transformers.MistralForCausalLM, config, root / "dense")
    folder = float_layouts.save(root / "dense", root / "model", "fp8-tensor")
    tensors = {}
    for name, tensor in oracle.stored_tensors(folder).items():
        if name.endswith(("q_proj.weight", "k_proj.weight")):  # Rotary pairs lie side by side.
            tensor = tensor.unflatten(0, (-1, 2, 16)).transpose(1, 2).flatten(0, 2)
        tensors[re.sub("|".join(_MISTRAL), lambda match: _MISTRAL[match[0]], name)] = tensor.clone()
    tensors["layers.0.attention.k_fake_quantizer.qscale_act"] = torch.ones(())
    save_file(tensors, folder / "consolidated.safetensors")
    shards = dict.fromkeys(oracle.stored_tensors(folder).keys() - tensors, "model.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    params = {"dim": 128, "hidden_dim": 192, "n_layers": 2, "n_heads": 4, "n_kv_heads": 2}
    params |= {"head_dim": 32, "vocab_size": models.VOCAB, "norm_eps": 1e-6, "rope_theta": 1e4}
    params["quantization"] = {"qformat_weight": "fp8_e4m3", "qscheme_act": "TENSOR"}
    (folder / "params.json").write_text(json.dumps(params))
    return folder


@pytest.mark.parametrize("options", [{}, {"config_format": "hf", "load_format": "hf"}], ids=str)
def test_mistrals_folder_is_read_from_the_files_that_vllm_loads(mistral, options):
    assert_like_its_twin(mistral, "A2", ROUNDED, **options)


def test_mistrals_own_files_are_enough(mistral, tmp_path):
    others = shutil.ignore_patterns("model*", "config.json")
    stored = read_stored(str(shutil.copytree(mistral, tmp_path / "model", ignore=others)))
    assert (stored.method, len(stored.contents.modules)) == ("fp8", 14)


def test_tensors_in_a_second_file_with_no_index_are_seen(tiny, tmp_path):
    folder = layouts.save(tiny("untied_llama"), tmp_path / "model", CT, Spec())
    moved = {}
    models.edit_tensors(folder, lambda t: moved.update({n: t.pop(n) for n in [*t] if ".1." in n}))
    save_file(moved, folder / "more.safetensors")
    assert len(read_stored(str(folder)).contents.modules) == 14


@pytest.mark.parametrize("omitted", ["visual", "self_attn", "shared_expert"])
def test_the_vendor_keeps_no_checkpoint_whose_config_omits_a_dense_layer(tiny, tmp_path, omitted):
    folder = layouts.save(tiny("deepseek_v3"), tmp_path / "model", CT, {EXPERTS: Spec()})
    models.edit_tensors(folder, lambda t: t.update({"visual.fc.weight": torch.ones(32, 32)}))
    edit_quantization(folder, lambda config: config["ignore"].append("re:visual.*"))
    assert not loader_of(folder, "A2").is_plugin
    edit_quantization(
        folder, lambda c: c.update(ignore=[n for n in c["ignore"] if omitted not in n])
    )
    assert loader_of(folder, "A2").is_plugin


def test_a_method_that_vllm_renames_is_read_as_the_checkpoint_declares_it(tiny, tmp_path):
    folder = float_layouts.save(tiny("deepseek_v3"), tmp_path / "model", "ct-mxfp4", EXPERTS)
    edit_quantization(folder, lambda config: config.update(quant_method="mxfp4"))  # Kimi K3's.
    assert loader_of(folder, "A2").is_plugin


@pytest.mark.parametrize("kind", float_layouts.OTHER_KINDS)
def test_microscaled_and_block_fp8_under_other_names(tiny, tmp_path, kind):
    folder = float_layouts.save(tiny("untied_llama"), tmp_path / "model", kind)
    assert_like_its_twin(folder, "A2", ROUNDED)
    assert loader_of(folder, "950").is_plugin == (kind != "modelopt-mxfp8")


def test_layers_that_no_kernel_can_hold_as_one_are_decoded(tiny, tmp_path, capsys):
    """Half of a fused layer is dense, experts differ, and a table is int4."""
    specs = {
        r".*0\.mlp\.up_proj": Spec(8, None),
        r".*experts\.2\.down_proj": Spec(8, 32),
        r".*embed_tokens": Spec(4, 64),
        r"(?!.*1\.self_attn\.q_a)" + f"({LINEARS})": Spec(4, 32),
    }
    assert_like_its_twin(layouts.save(tiny("deepseek_v3"), tmp_path / "model", CT, specs), "cpu")
    log = capsys.readouterr().out
    assert "mlp.up_proj: int8 per channel expanded" in log
    assert "o_proj: int4 g32 on the" in log


def test_experts_with_reordered_columns_are_decoded(tiny, tmp_path):
    specs = {EXPERTS: Spec(desc_act=True)}
    folder = layouts.save(tiny("deepseek_v3"), tmp_path / "model", "gptq", specs)
    assert_like_its_twin(folder, "A2", 0.02)


@pytest.mark.parametrize(("on", "group"), [("310P", 32), ("950", 16)])
def test_experts_that_a_chip_has_no_kernel_for_become_int8(tiny, tmp_path, on, group):
    folder = layouts.save(tiny("qwen3_next"), tmp_path / "model", CT, {EXPERTS: Spec(4, group)})
    assert_like_its_twin(folder, on, ROUNDED)


def test_an_early_gptq_checkpoint_has_its_settings_in_a_file_beside_the_config(tiny, tmp_path):
    folder = layouts.save(tiny("untied_llama"), tmp_path / "model", "gptq", Spec())
    config = json.loads((folder / "config.json").read_text())
    del config["quantization_config"]
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "quantize_config.json").write_text('{"bits": 4, "group_size": 32, "sym": true}')
    assert loader_of(folder, "A2").is_plugin
    assert_like_its_twin(folder, "A2", 0.02, quantization="gptq")
    dense = shutil.copytree(layouts.decoded(folder), tmp_path / "dense")
    shutil.copy(folder / "quantize_config.json", dense)
    assert not loader_of(dense, "A2").is_plugin


def test_a_wide_group_is_held_as_several(tmp_path):
    config = transformers.LlamaConfig(**models.SMALL | {"intermediate_size": 512})
    models.save(transformers.LlamaForCausalLM, config, tmp_path / "dense")
    spec = Spec(group=256, symmetric=False, desc_act=True)
    assert_like_its_twin(layouts.save(tmp_path / "dense", tmp_path / "model", "gptq", spec), "cpu")


def test_an_old_awq_file_of_falcon_has_its_activations_divided(tmp_path):
    catalog.save("falcon", tmp_path / "dense")
    checkpoints.awq(tmp_path / "dense", folder := tmp_path / "model")
    scales = (torch.rand(2, 512, generator=torch.Generator().manual_seed(0)) + 0.5).half()
    added = {f"transformer.h.{n}.mlp.act.scales": scales[n].clone() for n in range(2)}
    models.edit_tensors(folder, lambda tensors: tensors.update(added))

    def divide(tensors):
        for n in range(2):
            name = f"transformer.h.{n}.mlp.dense_4h_to_h.weight"
            tensors[name] = tensors[name].float() / scales[n]

    models.edit_tensors(layouts.decoded(folder), divide)
    assert_like_its_twin(folder, "cpu")


def test_a_cpu_serves_what_quantize_writes_by_default_with_no_flag(tiny, tmp_path):
    folder = layouts.save(tiny("untied_llama"), tmp_path / "model", CT, Spec(8, None))
    assert_like_its_twin(folder, "cpu")
