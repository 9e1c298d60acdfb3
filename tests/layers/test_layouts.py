"""The hub's layouts through whole engines, against Transformers on the decoded weights."""

import pytest
import torch

from tests.support import layouts, oracle
from tests.support.decoding import assert_decodes_like, decode
from tests.support.engine import PROMPTS, engines, run_engine
from tests.support.layouts import LINEARS, Spec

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


def assert_serves(folder, on, tolerance=0.03, most=1.1, oracle_folder=None, **options):
    """On Ascend it needs no flag."""
    flag = {"quantization": "ext_ascend"} if on in ("cpu", "cuda") else {}
    options = {"dtype": "float16"} | flag | options
    decoded, held, method = run_engine(decode_and_measure, folder, on=on, **options)
    reference = oracle.transformers_model(oracle_folder or layouts.decoded(folder))
    assert_decodes_like(decoded, reference, tolerance)
    assert method == "ext_ascend"
    assert held <= most * sum(path.stat().st_size for path in folder.glob("*.safetensors"))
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


@pytest.mark.parametrize(("model", "case"), [("phi3", "gptq_v2"), ("untied_llama", "awq")])
def test_projections_that_are_fused_on_disk_and_a_quantized_head(tiny, tmp_path, model, case):
    method, specs, options = CASES[case]
    specs = {"lm_head": Spec(4, 32, False), **specs} if case == "gptq_v2" else specs
    specs = (
        {k.replace("mlp", r"mlp\.\w+_proj"): v for k, v in specs.items()}
        if case != "awq"
        else specs
    )
    folder = layouts.save(tiny(model), tmp_path / "model", method, specs, **options)
    assert_serves(folder, "cpu")
