"""The hub's layouts through whole engines, against Transformers on the decoded weights."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers

from tests.support import layouts, models, oracle
from tests.support.decoding import assert_decodes_like, decode
from tests.support.engine import PROMPTS, engines, run_engine
from tests.support.layouts import LINEARS, Spec
from tests.support.tokenizer import tiny_tokenizer

ASYMMETRIC = Spec(group=64, symmetric=False)
CT = "compressed-tensors"
CASES = {
    "awq": ("awq", ASYMMETRIC, {}),
    # Its config gives each kind of layer other settings.
    "gptq": (
        "gptq",
        {
            r".*0\.mlp\.down": Spec(group=128),  # 192 columns: a short last group.
            r".*1\.mlp\.down": Spec(group=128, symmetric=False, desc_act=True),
            r".*\.o_proj": Spec(8, None, symmetric=False),
            r".*0\.self_attn": Spec(8, 32, desc_act=True),
            LINEARS: Spec(group=16, symmetric=False, desc_act=True),
        },
        {"same_order": False},
    ),
    "gptq_v2": (
        "gptq",
        {r".*mlp": Spec(8, 64, False), LINEARS: Spec(4, 32, False, True)},
        {"version": 2},
    ),
    "mixed": (
        CT,
        {
            r".*0\.mlp\.down": Spec(8, None),
            r".*1\.mlp\.down": Spec(4, 16, symmetric=False, desc_act=True),
            r".*0\.self_attn\.o": Spec(8, None, w8a8=True),
            r".*1\.self_attn\.o": Spec(4, None, symmetric=False),
            r".*0\.self_attn": Spec(8, 32, symmetric=False),
            LINEARS: Spec(4, 64),
        },
        {},
    ),
}
# W8A8 rounds its inputs, where the oracle does not.
TOLERANCE = {"mixed": 0.06}


def held_bytes(model):
    tensors = [t for m in model.modules() for t in (*m._parameters.values(), *vars(m).values())]
    storages = (t.untyped_storage() for t in tensors if isinstance(t, torch.nn.Parameter))
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def decode_and_measure(llm):
    return decode(llm, PROMPTS), sum(llm.apply_model(held_bytes)), llm.model_config.quantization


def assert_serves(folder, on, tolerance=0.03, most=1.1, **options):
    """On Ascend it needs no flag."""
    flag = {"quantization": "ext_ascend"} if on in ("cpu", "cuda") else {}
    options = {"dtype": "float16"} | flag | options
    decoded, held, method = run_engine(decode_and_measure, folder, on=on, **options)
    reference = oracle.transformers_model(layouts.decoded(folder))
    assert_decodes_like(decoded, reference, tolerance)
    assert method == "ext_ascend"
    stored = sum(path.stat().st_size for path in folder.glob("*.safetensors"))
    # A GPU's kernels pad such small matrices to whole tiles. tests/cuda measures larger ones.
    assert most is None or on == "cuda" or held <= most * stored
    return decoded


def saved(tiny, tmp_path, case, model="llama"):
    method, specs, options = CASES[case]
    return layouts.save(tiny(model), tmp_path / "model", method, specs, **options)


@pytest.mark.parametrize("on", engines("cpu", "A2", "cuda", "npu"))
@pytest.mark.parametrize("case", CASES)
def test_a_layout_gives_the_right_answers_and_stays_compressed(tiny, tmp_path, case, on, capsys):
    assert_serves(saved(tiny, tmp_path, case), on, TOLERANCE.get(case, 0.03))
    log = capsys.readouterr().out
    assert "Layer mlp.gate_up_proj: int" in log
    assert "failed its check" not in log
    assert on == "cuda" or "portable" not in log


@pytest.mark.parametrize("on", ["950", "310P"])
def test_the_other_chips(tiny, tmp_path, on):
    assert_serves(saved(tiny, tmp_path, "mixed"), on, TOLERANCE["mixed"])


@pytest.mark.parametrize(("on", "case"), [("cpu", "mixed"), ("A2", "gptq_v2")])
def test_two_ranks(tiny, tmp_path, on, case):
    method, specs, options = CASES[case]
    specs = {r".*down": Spec(4, 32, False, True), **specs} if on == "A2" else specs
    folder = layouts.save(tiny("llama"), tmp_path / "model", method, specs, **options)
    # Both ranks hold the one KV head, the norms and a padded share of the vocabulary.
    assert_serves(folder, on, TOLERANCE["mixed"], most=1.2, tensor_parallel_size=2)


@pytest.mark.parametrize("on", engines("A2", "cuda", "npu"))
def test_graphs(tiny, tmp_path, on):
    decoded = assert_serves(saved(tiny, tmp_path, "mixed"), on, TOLERANCE["mixed"], graphs=True)
    if on == "A2":
        assert decoded.activity["replays"]
        assert not decoded.activity["waits"]


def test_scales_for_an_8_bit_cache_are_left_out(tiny, tmp_path, capsys):
    folder = layouts.save(tiny("llama"), tmp_path / "model", CT, Spec())
    config = json.loads((folder / "config.json").read_text())["quantization_config"]
    cache = {"num_bits": 8, "type": "float", "strategy": "tensor"}
    models.edit_config(folder, quantization_config=config | {"kv_cache_scheme": cache})
    names = [f"model.layers.{n}.self_attn.{part}_scale" for n in (0, 1) for part in "kv"]
    models.edit_tensors(folder, lambda tensors: tensors.update({n: torch.ones(1) for n in names}))
    assert_serves(folder, "A2")
    assert "8-bit KV cache are not used: it has 16 bits" in capsys.readouterr().out


def test_projections_that_are_fused_on_disk_and_a_quantized_head(tiny, tmp_path):
    specs = {"lm_head": Spec(8, None), LINEARS: Spec(4, 32, symmetric=False, desc_act=True)}
    assert_serves(layouts.save(tiny("phi3"), tmp_path / "model", "gptq", specs), "cpu")


def decode_after_reload(llm, folder):
    llm.collective_rpc("reload_weights", kwargs={"weights_path": str(folder)})
    return decode(llm)


def decode_after_refusals(llm, folders):
    causes = []
    for folder in folders:
        with pytest.raises(Exception, match="is not quantized like the running model") as caught:
            decode_after_reload(llm, folder)
        causes.append(str(caught.value))
    for folder in folders[2:]:  # Only their configs tell the others apart.
        refuse_tensors(llm, folder, list)
    decoded = decode(llm)
    llm.collective_rpc(reload_tensors, args=(llm.model_config.model, iter))
    assert decode(llm).tokens == decoded.tokens
    refuse_tensors(llm, folders[-1], iter)
    return decoded, causes


def reload_tensors(worker, folder, kind):
    worker.reload_weights(kind(oracle.stored_tensors(Path(folder)).items()))


def refuse_tensors(llm, folder, kind):
    fix = "start a new server" if kind is list else "the model is half updated"
    with pytest.raises(Exception, match=f"is in another form; {fix}"):
        llm.collective_rpc(reload_tensors, args=(folder, kind))


def test_a_reload_in_another_form_is_refused_and_changes_nothing(tiny, tmp_path):
    dense, spec = tiny("llama"), Spec(symmetric=False)
    folder = layouts.save(dense, tmp_path / "model", "gptq", spec)
    others = {
        "it is gptq_v2, not gptq": layouts.save(dense, tmp_path / "a", "gptq", spec, version=2),
        "stored in another form": layouts.save(dense, tmp_path / "b", "gptq", Spec()),
        "it is dense, not gptq": dense,
        "in another form": layouts.save(dense, tmp_path / "c", "gptq", Spec(8, symmetric=False)),
    }
    (tmp_path / "c" / "config.json").unlink()  # Its codes would be read as the running ones.
    decoded, causes = run_engine(
        decode_after_refusals, folder, [*others.values()], quantization="ext_ascend"
    )
    assert all(cause in found for cause, found in zip(others, causes, strict=True))
    assert_decodes_like(decoded, oracle.transformers_model(layouts.decoded(folder)), 0.03)


def test_repacked_weights_can_be_reloaded(tiny, tmp_path):
    models.llama(tmp_path / "dense", seed=1)
    other = layouts.save(tmp_path / "dense", tmp_path / "other", *CASES["mixed"][:2])
    decoded = run_engine(decode_after_reload, saved(tiny, tmp_path, "mixed"), other, on="A2")
    assert_decodes_like(decoded, oracle.transformers_model(layouts.decoded(other)), 0.06)


@pytest.mark.parametrize("on", ["cpu", "A2"])
# The newest compressed-tensors no longer reads the second, whose columns are reordered.
@pytest.mark.parametrize("name", ["w4a16", pytest.param("mixed", marks=pytest.mark.v0_30)])
def test_what_llm_compressor_wrote(tmp_path, name, on):
    """The oracle is Transformers with compressed-tensors' own decompression."""
    folder = shutil.copytree(
        Path(__file__).parents[1] / "data/llm_compressor" / name, tmp_path / "m"
    )
    tiny_tokenizer().save_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    model(torch.tensor([[1]]))  # It decompresses at its first call.
    weights = {name: model.get_parameter(name).float() for name in _dense_names(model.config)}
    dense = transformers.LlamaForCausalLM(transformers.LlamaConfig(**_shape(model.config)))
    dense.load_state_dict(weights)
    dense.save_pretrained(layouts.decoded(folder))
    assert_serves(folder, on, 0.06)


def _shape(config):
    return {key: value for key, value in config.to_dict().items() if key != "quantization_config"}


def _dense_names(config):
    with torch.device("meta"):
        return transformers.LlamaForCausalLM(
            transformers.LlamaConfig(**_shape(config))
        ).state_dict()


CONSUMER = {
    "kv_connector": "IdleConnector",
    "kv_connector_module_path": "tests.support.connector_double",
    "kv_role": "kv_consumer",
}


@pytest.mark.parametrize(
    ("on", "options"),
    [("950", {}), ("A2", {"kv_transfer_config": CONSUMER})],
    ids=["950", "A2-consumer"],
)
@pytest.mark.parametrize("quantized", [r".*_(a|b)_proj", r".*\.q_b_proj"], ids=["all", "q_b_proj"])
def test_latent_attention_never_fuses_quantized_projections(tiny, tmp_path, on, options, quantized):
    folder = layouts.save(tiny("deepseek_v3"), tmp_path / "model", CT, {quantized: Spec(4, 32)})
    decoded = assert_serves(folder, on, most=None, **options)
    assert not [name for name in decoded.activity["calls"] if "mla_pr" in name]
