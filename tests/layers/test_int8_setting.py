"""`"weights": "int8"` through whole engines, against Transformers on the stored weights."""

import functools
import math
import shutil

import pytest
import torch
import transformers

from tests.ascend.checks import NO_HOOK
from tests.layers.test_floats import ROUNDED, TWO_RANKS
from tests.layers.test_layouts import decode_after_reload, saved
from tests.layers.test_refusals import drop, fill
from tests.support import float_layouts, gpu_engine, layouts, memory, models, oracle
from tests.support.decoding import assert_decodes_like, decode
from tests.support.engine import (
    EngineError,
    engine_marks,
    in_process,
    resident_tensors,
    run_engine,
    with_engine,
)

INT8 = {"hf_overrides": {"ext_ascend": {"weights": "int8"}}}
EXPERT_RANKS = {"enable_expert_parallel": True, **TWO_RANKS}


def decode_and_look(llm):
    return decode(llm), llm.apply_model(resident_tensors)[0]


def case(on, model, **options):
    return pytest.param(on, model, options, marks=engine_marks(on), id=f"{on}-{model}-{options}")


@pytest.mark.parametrize(
    ("on", "model", "options"),
    [
        case("A2", "deepseek_v3", graphs=True, **TWO_RANKS),
        case("310P", "qwen3_next"),
        case("cpu", "phi3", **TWO_RANKS),
        case("cpu", "deepseek_v3", dtype="float16", **EXPERT_RANKS),
        case("cuda", "deepseek_v3", graphs=True),
        case("npu", "deepseek_v3"),
    ],
)
def test_a_dense_checkpoint_is_held_as_int8(tiny, capsys, on, model, options):
    folder = tiny(model)
    decoded, tensors = run_engine(decode_and_look, folder, on=on, env=NO_HOOK, **INT8, **options)
    assert_decodes_like(decoded, oracle.transformers_model(folder), ROUNDED)
    log = capsys.readouterr().out
    assert "o_proj: dense rounded to int8 per channel" in log
    assert "failed its check" not in log
    dtypes = {name: dtype for name, (dtype, _) in tensors.items()}
    converted = ("o_proj.operand_0", "gate_up_proj.operand_0", "w13_weight", "w2_weight")
    # Humming packs four codes to a word. On Hopper it leaves the linears' product to CUTLASS.
    experts = "torch.int32" if on == "cuda" else "torch.int8"
    linears = "torch.int8" if on == "cuda" and gpu_engine.is_hopper() else experts
    for leaf, codes in zip(converted, (linears, linears, experts, experts), strict=True):
        found = {dtypes[name] for name in dtypes if name.endswith(leaf)}
        assert found == ({codes} if "proj" in leaf or model != "phi3" else set())
    assert not [name for name in dtypes if ".gate." in name and "int" in dtypes[name]]


@pytest.mark.parametrize(("on", "layout"), [("A2", "gptq"), ("cpu", "awq")])
def test_a_quantized_checkpoint_is_held_as_int8(tiny, tmp_path, capsys, on, layout):
    folder = saved(tiny, tmp_path, layout)
    decoded = run_engine(decode, folder, on=on, **INT8)
    assert_decodes_like(decoded, oracle.transformers_model(layouts.decoded(folder)), ROUNDED)
    lines = [line for line in capsys.readouterr().out.splitlines() if " Layer " in line]
    tables = [line for line in lines if "Layer embed_tokens: dense rounded to int8" in line]
    assert len(tables) == 1
    assert len(linears := {*lines} - {*tables}) >= 4
    assert all("rounded to int8 per channel, int8 inputs, rotated" in line for line in linears)


def reload_and_look(llm, folder):
    return decode(llm), decode_after_reload(llm, folder), llm.apply_model(resident_tensors)[0]


@pytest.mark.parametrize(
    ("on", "model", "options"),
    [
        case("A2", "llama", graphs=True, additional_config={"weight_nz_mode": 0}),
        case("cpu", "untied_llama", **TWO_RANKS),
        case("cuda", "llama", graphs=True),
    ],
)
def test_the_tables_are_int8_too_and_can_be_reloaded(tiny, tmp_path, on, model, options):
    getattr(models, model)(tmp_path, seed=1)
    before, after, tensors = run_engine(
        reload_and_look, tiny(model), tmp_path, on=on, **INT8, **options
    )
    assert_decodes_like(before, oracle.transformers_model(tiny(model)), ROUNDED)
    assert_decodes_like(after, oracle.transformers_model(tmp_path), ROUNDED)
    tables = [kind for name, kind in tensors.items() if "embed_tokens" in name or "lm_head" in name]
    wide = [dtype for dtype, shape in tables if math.prod(shape) > models.VOCAB * 32]
    assert [dtype[-4:] for dtype in wide] == ["int8"] * (1 if model == "llama" else 2)


def peak_and_final_bytes(folder, options):
    return memory.while_loading(functools.partial(with_engine, repr, folder, on="A2", **options))


@pytest.mark.parametrize("stored", ["dense", "fp8", "fp8 as int4"])
def test_the_device_never_holds_much_more_than_the_result(tmp_path, stored):
    sizes = {"hidden_size": 256, "num_hidden_layers": 28, "moe_intermediate_size": 256}
    config = transformers.Qwen3MoeConfig(
        **models.SMALL | sizes, num_experts=4, num_experts_per_tok=2
    )
    models.save(transformers.Qwen3MoeForCausalLM, config, folder := tmp_path / "dense")
    dense_bytes = (folder / "model.safetensors").stat().st_size
    if stored != "dense":
        folder = float_layouts.save(folder, tmp_path / "fp8")
    int4 = {"hf_overrides": {"ext_ascend": {"weights": "int4"}}}
    options, share = {"dense": (INT8, 0.5), "fp8": ({}, 0.5)}.get(stored, (int4, 0.3))
    peak, final = in_process(peak_and_final_bytes, folder, options, on="A2")
    assert share * dense_bytes < final < (share + 0.03) * dense_bytes
    assert peak <= 1.2 * final


def test_dense_weights_can_be_reloaded(tiny, tmp_path):
    models.deepseek_v3(tmp_path / "other", seed=1)
    folders = tiny("deepseek_v3"), tmp_path / "other"
    decoded = run_engine(decode_after_reload, *folders, on="A2", env=NO_HOOK, **INT8)
    assert_decodes_like(decoded, oracle.transformers_model(folders[1]), ROUNDED)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (drop("1.self_attn.kv_a_proj"), "a part of .*1.self_attn.fused_qkv_a_proj.weight is miss"),
        (drop("experts.2.up_proj"), "a part of .*layers.1.mlp.experts.*w13_weight is missing"),
        (fill("model.layers.0.mlp.up_proj.weight", torch.inf), "up_proj.weight holds NaN or inf"),
    ],
    ids=["projection", "expert", "infinite"],
)
def test_damage_stops_start_up(tiny, tmp_path, damage, message):
    folder = shutil.copytree(tiny("deepseek_v3"), tmp_path / "model")
    models.edit_tensors(folder, damage)
    with pytest.raises(EngineError, match=message):
        run_engine(repr, folder, dtype="float16", **INT8)


def refusals(cases):
    from vllm.engine.arg_utils import EngineArgs

    for folder, options in cases:
        with pytest.raises(
            ValueError, match=r"ext_ascend.weights needs a dense .* drop the setting"
        ):
            EngineArgs(str(folder), **INT8, **options).create_model_config()
    return len(cases)


def test_the_setting_is_never_ignored(tiny, tmp_path):
    other, slim = (shutil.copytree(tiny("llama"), tmp_path / name) for name in ("other", "slim"))
    models.edit_config(other, quantization_config={"quant_method": "bitsandbytes"})
    (slim / "quant_model_description.json").write_text("{}")
    cases = [(other, {}), (slim, {}), (tiny("llama"), {"quantization": "fp8"})]
    assert in_process(refusals, cases, on="A2") == 3
