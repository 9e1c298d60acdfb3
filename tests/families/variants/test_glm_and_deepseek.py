"""GLM-5.3-Flash and DeepSeek-V4 on the double, beyond their rows in the sweep."""

import json
import re
import shutil

import pytest
import torch

from scripts import launch_lines
from tests.families import flagships, planned
from tests.layers.test_int4_setting import INT4
from tests.support import layouts, newest
from tests.support.decoding import decode
from tests.support.engine import PROMPTS, EngineError, run_engine

NAMES = ("glm5_next", "deepseek_v4")
# What the indexers choose among: twice GLM's 32 tokens, and half again DeepSeek's 512 groups of 4.
LONG = {"glm5_next": 70, "deepseek_v4": 3000}
_FP8 = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
# The other sizes of both Flash models are Transformers' defaults.
REAL = {
    "glm5_next": _FP8
    | {"architectures": ["Glm5NextForConditionalGeneration"], "model_type": "glm5_next"}
    | {"text_config": {"index_kpool": 4, "num_nextn_predict_layers": 1}},
    "deepseek_v4": _FP8
    | {"architectures": ["DeepseekV4ForCausalLM"], "model_type": "deepseek_v4"}
    | {"compress_ratios": [0, 0, *[4, 128] * 20, 4, 0], "expert_dtype": "fp4"}
    | {"num_nextn_predict_layers": 1},
}
NEWEST = pytest.mark.skipif(not newest.IS_HERE, reason="needs vLLM and vllm-ascend 0.35")
READ_DENSE = {"wo_a", "e_proj", "h_proj"}
MTP = {"speculative_config": {"method": "mtp", "num_speculative_tokens": 1}}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    root = tmp_path_factory.mktemp("published")

    def folder(name):
        if not (root / name).exists():
            flagships.MODELS[name].save(root / name)
        return root / name

    return folder


def serve(job, name, folder, *arguments, **options):
    options = {"on": "A2"} | flagships.MODELS[name].options | options
    return run_engine(job, folder, *arguments, **options)


def error(name, folder, decoded):
    return flagships.worst_error(decoded, flagships.MODELS[name].oracle(layouts.decoded(folder)))


def record_drafts(worker):
    runner = worker.model_runner
    drafter = (getattr(runner, "speculator", None) or runner.drafter).model
    compute, worker.drafts = drafter.compute_logits, []
    drafter.compute_logits = lambda *a, **k: worker.drafts.append(x := compute(*a, **k)) or x


def recorded_drafts(worker):
    return worker.drafts[0][0].float().numpy()


def draft_and_decode(llm):
    """The first token is fixed, so that any two engines draft from the same text."""
    from vllm import SamplingParams

    llm.collective_rpc(record_drafts)
    fixed = SamplingParams(max_tokens=2, allowed_token_ids=[9], detokenize=False)
    llm.generate({"prompt_token_ids": PROMPTS[1]}, fixed, use_tqdm=False)
    return torch.tensor(llm.collective_rpc(recorded_drafts)[0]), decode(llm)


@pytest.mark.parametrize("name", NAMES)
def test_mtp_drafts_as_on_the_dense_twin(saved, capsys, name):
    drafts, decoded = serve(draft_and_decode, name, saved(name), **MTP)
    assert set(re.findall(r"(\w+): .* expanded", capsys.readouterr().out)) <= READ_DENSE
    expected, _ = serve(draft_and_decode, name, layouts.decoded(saved(name)), **MTP)
    assert (drafts - expected).norm() < flagships.MOST_ERROR * expected.norm()
    assert error(name, saved(name), decoded) < flagships.MOST_ERROR


@pytest.mark.skipif(newest.IS_HERE, reason="vllm-ascend 0.35 has the indexer right")
def test_a_context_that_the_vendor_would_get_wrong_is_refused(saved):
    with pytest.raises(
        EngineError, match=r"install vllm-ascend 0\.35, or pass --max-model-len 512"
    ):
        serve(repr, "glm5_next", saved("glm5_next"), max_model_len=513)


@pytest.mark.parametrize("name", [pytest.param("glm5_next", marks=NEWEST), "deepseek_v4"])
def test_attention_takes_what_the_indexer_chooses(saved, tmp_path, name):
    """The prompt is split, so that the later steps read each cache back."""
    folder, length = saved(name), LONG[name]
    prompt = torch.randint(7, 257, (length,), generator=torch.Generator().manual_seed(0)).tolist()
    sizes = {"max_model_len": 512 * (1 + length // 512), "max_num_batched_tokens": length // 2 + 3}
    decoded = serve(decode, name, folder, [prompt], kv_cache_memory_bytes=2**28, **sizes)
    assert error(name, folder, decoded) < flagships.MOST_ERROR
    config = shutil.copytree(layouts.decoded(folder), tmp_path / "attends to all") / "config.json"
    config.write_text(re.sub(r'("index_topk": )\d+', r"\g<1>4096", config.read_text()))
    twin = flagships.MODELS[name].oracle(config.parent)
    assert flagships.worst_error(decoded, twin) > flagships.MOST_ERROR


@pytest.mark.parametrize("name", NAMES)
def test_graphs(saved, name):
    decoded = serve(decode, name, saved(name), graphs=True)
    assert error(name, saved(name), decoded) < flagships.MOST_ERROR
    assert decoded.activity["replays"]
    assert not decoded.activity["waits"]


@pytest.mark.parametrize("name", NAMES)
def test_int4_experts_are_those_of_the_dense_twin(saved, capsys, name):
    """`test_int4_setting` holds the rounding of dense experts against Transformers."""
    folder = saved(name)
    decoded = serve(decode, name, folder, PROMPTS, 1, **INT4)
    assert len(re.findall(r"experts\.w(?:13|2): FP.* to int4", capsys.readouterr().out)) == 2
    dense = serve(decode, name, layouts.decoded(folder), PROMPTS, 1, **INT4)
    torch.testing.assert_close(decoded.logprobs, dense.logprobs, atol=0.01, rtol=0)
    assert error(name, folder, decoded) < 0.35


def token_bytes(llm):
    """By vllm-ascend's own specs, for the caches that grow with a request."""
    return llm.collective_rpc(_token_bytes)[0]


def _token_bytes(worker):
    worker.vllm_config.cache_config.block_size = 128  # The engine has since put its least there.
    specs = (spec for spec in worker.get_kv_cache_spec().values() if not hasattr(spec, "shapes"))
    growing = (spec for spec in specs if not getattr(spec, "sliding_window", None))
    return sum(spec.real_page_size_bytes / spec.block_size for spec in growing)


@pytest.mark.parametrize("name", NAMES)
def test_plan_knows_the_cache(saved, name):
    found = planned.plan(saved(name), "--spec-method", "ngram", chip="A2")
    held = serve(token_bytes, name, saved(name))
    assert found["cache_bytes_per_token"] == pytest.approx(held, abs=1)


@pytest.mark.parametrize(
    ("name", "most"), [pytest.param("glm5_next", 4 * 48e9, marks=NEWEST), ("deepseek_v4", 165e9)]
)
def test_the_real_sizes_fit_four_cards_with_int4(name, most):
    machine = "--chip", "A2", "--devices", "4", "--memory", "64GB"
    found = launch_lines.plan(REAL[name], *machine)
    assert not found["fits"]
    assert found["remedies"][0]["setting"] == '"weights": "int4"'
    found = launch_lines.plan(
        REAL[name], *machine, "--hf-overrides", json.dumps(INT4["hf_overrides"])
    )
    assert found["fits"]
    assert found["mtp"]
    assert found["max_model_len"] >= 2**19
    assert 4 * found["weight_bytes_per_device"] <= most


def test_start_up_names_the_way_out_before_it_loads(saved, capsys):
    """The double has 1 GiB. The matrices take 27 MiB as int8, and 22 MiB with int4."""
    small = {"kv_cache_memory_bytes": None, "gpu_memory_utilization": 0.024}
    way_out = r'take at least 2\d.\d MiB .*; set "weights": "int4" \(.* or use more devices'
    with pytest.raises(EngineError) as refusal:
        serve(repr, "deepseek_v4", saved("deepseek_v4"), **small)
    log = capsys.readouterr().out  # On 0.30 the worker is a process of its own, and says it here.
    assert re.search(way_out, f"{refusal.value}\n{log}")
    assert "Loading safetensors" not in log
