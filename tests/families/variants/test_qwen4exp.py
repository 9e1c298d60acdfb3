"""Qwen3.8-Flash-Next from its published layouts, over the double, with the plugin's other parts.

`families.flagships` serves it plainly on each chip, on one rank and on two.
"""

import json
import re
import shutil

import pytest
import torch

from tests.ascend.test_decisions import assert_decides_like
from tests.families import planned
from tests.families.flagships import MOST_ERROR, worst_error
from tests.families.published import RUNS
from tests.mtp import checks
from tests.support import layouts, models, oracle, qwen4exp
from tests.support.decoding import decode
from tests.support.engine import PROMPTS, EngineError, resident_tensors, run_engine
from tests.support.heads import save_published_head
from tests.support.server import forked_server
from vllm_ext_ascend.cli import main

TOLERANCE = 0.03
MTP = {"method": "mtp", "num_speculative_tokens": 2}
# On a device as small as the double, vllm-ascend warms up with a small share of the batch.
GRAPHS = {"graphs": True, "max_num_batched_tokens": 256, "max_num_seqs": 2}
# vLLM reads the host's copy of the queries' lengths there, which the double takes for a wait.
ON_THE_HOST = re.compile(r"aten::item at .*/vllm/.*/(common/qsa_indexer|backends/utils)\.py")
ON_THE_DEVICE = {"cpu_offload": False}
# The second is long enough for the indexer to leave out half of it.
SHORT = [PROMPTS[0], PROMPTS[2][:34]]


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    root = tmp_path_factory.mktemp("qwen4exp")

    def folder(kind, planted=False):
        path = root / f"{kind}-{planted}"
        return path if path.exists() else qwen4exp.publish(path, kind, planted)

    return folder


def run(job, folder, *arguments, **options):
    return run_engine(job, folder, *arguments, **{"on": "A2"} | qwen4exp.OPTIONS | options)


def error(decoded, folder):
    return worst_error(decoded, qwen4exp.reference(layouts.decoded(folder)))


@pytest.mark.parametrize("part", ["ngram_embedding", "experts.down_proj", "indexer.index_qk_proj"])
@torch.no_grad()
def test_a_fault_in_each_part_would_show(published, part):
    twin, tokens = oracle.transformers_model(layouts.decoded(published("fp8"))), PROMPTS[2]
    right = twin(torch.tensor([tokens]), use_cache=False).logits[0, -1]
    for name, parameter in twin.named_parameters():
        if part in name:
            parameter.copy_(parameter.roll(1, 0))
    wrong = twin(torch.tensor([tokens]), use_cache=False).logits[0, -1]
    assert (wrong - right).norm() > 1.5 * MOST_ERROR * right.norm()


def speculate(llm):
    decoded, acceptance = decode(llm, SHORT, steps=8), checks.acceptance(llm)
    draft = checks.first_draft(llm) if llm.model_config.enforce_eager else None
    return decoded, acceptance, draft, llm.collective_rpc(checks.drafter_tensors)[0]


@pytest.mark.parametrize(
    ("kind", "options"),
    [("nvfp4", {}), ("fp8", RUNS["A3, two ranks"]), ("fp8", GRAPHS)],
    ids=["nvfp4", "two ranks", "graphs"],
)
def test_mtp(published, kind, options):
    folder = published(kind, planted=True)
    decoded, acceptance, draft, held = run(
        speculate, folder, speculative_config=MTP, disable_log_stats=False, **options
    )
    assert error(decoded, folder) < TOLERANCE / 2
    assert 0.1 < acceptance < 1
    assert bool(decoded.activity["replays"]) == ("graphs" in options)
    assert [wait for wait in decoded.activity["waits"] if not ON_THE_HOST.search(wait)] == []
    stacks = {dtype for name, (dtype, shape) in held.items() if len(shape) == 3}
    assert stacks == {"torch.int8"}
    if draft:
        expected = qwen4exp.draft_logits(layouts.decoded(folder), draft.tokens)
        assert (draft.logits[0] - expected).norm() < TOLERANCE * expected.norm()


def decode_and_list(llm, label=None):
    return decode(llm, SHORT, label=label), llm.apply_model(resident_tensors)[0]


def test_a_head_file(published, tmp_path):
    folder, ids = published("fp8"), [299, 7, 150, 31]
    rows = torch.randn(4, 128, generator=torch.Generator().manual_seed(0)).bfloat16() / 8
    env = {"JEV_LINEAR_HEAD": save_published_head(tmp_path / "head.safetensors", rows, ids)}
    decoded, held = run(decode_and_list, folder, ids[0], env=env)
    tables = [name for name, (_, shape) in held.items() if shape[:1] == (320,)]
    assert tables == ["language_model.model.embed_tokens.weight"]
    assert all(steps.isfinite().sum(1).eq(4).all() for steps in decoded.logprobs)
    twin = shutil.copytree(layouts.decoded(folder), tmp_path / "twin")
    models.edit_tensors(twin, lambda t: t["lm_head.weight"].index_put_((torch.tensor(ids),), rows))
    reference = qwen4exp.reference(twin)
    for prompt, tokens, got in zip(decoded.prompts, decoded.tokens, decoded.logprobs, strict=True):
        logits = reference(torch.tensor([prompt + tokens[:-1]]), use_cache=False).logits
        expected = logits[:, len(prompt) - 1 :, ids].log_softmax(-1)
        assert (got[:, ids] - expected).abs().amax(-1).amin(0).max() < 0.06


def test_decisions(published, tmp_path):
    """Its indexer keeps every token here, so that no near tie can move an answer."""
    folder = shutil.copytree(published("fp8"), tmp_path / "model")
    twin = shutil.copytree(layouts.decoded(published("fp8")), tmp_path / "twin")
    for each in (folder, twin):
        text = json.loads((each / "config.json").read_text())["text_config"]
        models.edit_config(each, text_config=text | {"indexer_budget": 256})
    flags = "--choice", "--language-model-only", "--max-model-len=256", "--dtype=bfloat16"
    with forked_server(folder, tmp_path / "log", *flags, on="A2") as url:
        assert_decides_like(url, oracle.transformers_model(twin), tolerance=0.015)


@pytest.mark.parametrize(
    ("weights", "stack", "tolerance"), [("int8", "torch.int8", 0.06), ("int4", "torch.int32", 0.3)]
)
def test_a_weights_setting_with_the_table_on_the_device(published, weights, stack, tolerance):
    folder, overrides = published("fp8"), {"ext_ascend": {"weights": weights}}
    decoded, held = run(
        decode_and_list, folder, hf_overrides=overrides, engram_config=ON_THE_DEVICE
    )
    assert error(decoded, folder) < tolerance
    assert held[f"language_model.{qwen4exp.TABLE.replace('language_model.', '')}.weight"] == (
        "torch.int8",
        (2176, 64),
    )
    assert stack in {dtype for name, (dtype, _) in held.items() if "w13" in name}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t.pop(f"{qwen4exp.TABLE}.weight_scale"), "weight_scale is missing"),
        (lambda t: t[f"{qwen4exp.TABLE}.weight_scale"].zero_(), "weight_scale is negative, zero"),
        (lambda t: t.pop(f"{qwen4exp.TABLE}.shard_2.weight"), r"part of \S+ngram_embedding.weight"),
    ],
    ids=["no scale", "a scale of zero", "no last shard"],
)
def test_a_damaged_table_is_refused(published, tmp_path, change, message):
    models.edit_tensors(folder := shutil.copytree(published("fp8"), tmp_path / "model"), change)
    with pytest.raises(EngineError, match=message):
        run(decode, folder)


def test_tables_that_are_not_read_are_not_called_damaged(published, tmp_path, capsys):
    assert main(["quantize", str(published("fp8")), "-o", str(tmp_path / "out"), "--no-calibrate"])
    assert "n-gram table in FP8, which `quantize` does not decode" in capsys.readouterr().err
    packed = {f"{qwen4exp.TABLE}.shard_0.weight": torch.zeros(726, 32, dtype=torch.uint8)}
    folder = shutil.copytree(published("nvfp4"), tmp_path / "model")
    models.edit_tensors(folder, lambda tensors: tensors.update(packed))
    assert main(["plan", str(folder), "--chip", "A2"])
    assert "read only in 16 bits, or in FP8 with one scale" in capsys.readouterr().err


@pytest.mark.parametrize("kind", ["fp8", "nvfp4"])
def test_plan_counts_the_table_where_it_lies(published, tmp_path, kind):
    def plan(folder, *flags):
        return planned.plan(folder, "--devices", 2, "--language-model-only", *flags, chip="A2")

    values, on_host = 2176 * 64 // 2, plan(published(kind))
    assert on_host["host_bytes_per_device"] == values
    (table,) = (row for row in on_host["layers"] if row["name"].endswith("ngram_embedding"))
    assert (table["scheme"], table["bytes_per_device"]) == ("int8 g32", values // 8)
    on_device = plan(published(kind), "--engram-config", json.dumps(ON_THE_DEVICE))
    assert on_device["host_bytes_per_device"] == 0
    assert on_device["weight_bytes_per_device"] == on_host["weight_bytes_per_device"] + values
    # With the drafter's, two layers have keys and values, and an indexer's key for four tokens.
    assert on_host["cache_bytes_per_token"] == 2 * (2 * 128 * 2 + 128 * 2 // 4)
    shutil.copy(published(kind) / "config.json", tmp_path)
    guessed = plan(tmp_path)
    assert (guessed["read_from"], guessed["host_bytes_per_device"]) == ("config", values)
    weights = on_host["weight_bytes_per_device"]
    assert guessed["weight_bytes_per_device"] == pytest.approx(weights, rel=0.03)
