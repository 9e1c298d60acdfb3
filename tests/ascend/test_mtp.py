"""Qwen3-Next and LongCat-Flash with their drafters."""

import functools

import pytest

from tests.ascend.checks import EXACT, TOLERANCE, assert_graphs_ran, case, on_devices
from tests.mtp import checks
from tests.mtp.reference import Reference
from tests.support import models
from tests.support.decoding import assert_decodes_like, decode
from tests.support.engine import (
    WITHOUT_PLUGIN,
    EngineError,
    half_dtype,
    in_process,
    run_engine,
    with_engine,
)
from vllm_ext_ascend.cli import main
from vllm_ext_ascend.patching import after_import

LIMIT = 48
# More than a batch. LongCat's last two meet the context limit; tests/draft takes Qwen3-Next there.
PROMPTS = {
    "qwen3_next": [checks.PROMPTS[i] for i in (0, 2, 3, 1, 4)],
    "longcat_flash": [checks.PROMPTS[i] for i in (0, 2, 3, 8, 11)],
}
OPTIONS = {
    "speculative_config": {"method": "mtp", "num_speculative_tokens": 2},
    "max_model_len": LIMIT,
    "max_num_batched_tokens": 128,
    "max_num_seqs": 4,
    "disable_log_stats": False,
}
VARIANTS = {"qwen3_next": {}, "longcat": {"own_embedding": True}}
EXPERTS = {"tensor_parallel_size": 2, "enable_expert_parallel": True}


def speculate(llm):
    """A graph replays no Python, so only an eager drafter shows its logits."""
    decoded = decode(llm, PROMPTS[llm.model_config.hf_config.model_type], steps=10)
    acceptance = checks.acceptance(llm)
    return decoded, acceptance, checks.first_draft(llm) if llm.model_config.enforce_eager else None


def assert_speculates(outcome, folder, on):
    decoded, acceptance, draft = outcome
    reference = Reference(folder)
    assert_decodes_like(decoded, reference.target, TOLERANCE[half_dtype(folder, on)])
    assert 0.2 < acceptance < 0.95
    if draft:
        assert len(draft.logits) == 2
        checks.assert_right_draft(draft, reference)


@pytest.mark.parametrize(
    ("on", "name", "options"),
    [
        *(case("A2", name, graphs=True) for name in VARIANTS),
        *(case("A2", name, tensor_parallel_size=2) for name in VARIANTS),
        *(case("A2", name, **EXPERTS) for name in VARIANTS),
        case("950", "qwen3_next"),
        case("310P", "qwen3_next"),
        *(each for name in VARIANTS for each in on_devices(name) + on_devices(name, graphs=True)),
    ],
)
def test_text_and_drafts(checkpoint, on, name, options):
    folder = checkpoint(name, **VARIANTS[name])
    outcome = run_engine(speculate, folder, on=on, **OPTIONS, **options)
    assert_speculates(outcome, folder, on)
    assert_graphs_ran(outcome[0], on, options)


@pytest.mark.parametrize(
    ("on", "name", "options"),
    [case("A2", "qwen3_next"), case("950", "longcat"), *on_devices("qwen3_next")],
)
def test_in_fp8_int4(checkpoint, tmp_path, on, name, options):
    main(
        [
            "quantize",
            str(checkpoint(name, **VARIANTS[name])),
            "-o",
            str(tmp_path / "model"),
            "--scheme",
            "fp8_int4",
            "--no-calibrate",
        ]
    )
    outcome = run_engine(speculate, tmp_path / "model", on=on, env=EXACT, **OPTIONS, **options)
    assert_speculates(outcome, tmp_path / "model", on)


def test_identity_experts_through_mc2_and_all_to_all(checkpoint):
    """An A3 takes the first for small batches and the second for large ones."""
    folder = checkpoint("longcat", **VARIANTS["longcat"])
    outcome = run_engine(speculate, folder, on="A3", **OPTIONS, **EXPERTS)
    assert_speculates(outcome, folder, "A3")
    calls = set(outcome[0].activity["calls"])
    assert {"npu_moe_distribute_dispatch_v2", "npu_moe_token_permute"} <= calls


def speculate_and_look(llm):
    seen = (llm.collective_rpc(look)[0] for look in (checks.drafter_tensors, checks.own_classes))
    return speculate(llm), *seen


@pytest.mark.parametrize("name", VARIANTS)
def test_the_drafter_shares_its_tables_and_has_the_npus_layers(checkpoint, name):
    folder = checkpoint(name, **VARIANTS[name])
    outcome, tensors, classes = run_engine(speculate_and_look, folder, on="A2", **OPTIONS)
    assert_speculates(outcome, folder, "A2")
    tables = [key for key, (_, shape) in tensors.items() if shape == (320, 128)]
    assert tables == (["own_embedding.weight"] if name == "longcat" else [])
    if name == "qwen3_next":
        layers = {"NPURMSNorm", "Qwen3NextDecoderLayer"}
        assert classes == [
            layers | {"Qwen3NextForCausalLM", "Qwen3NextModel"},
            layers | {"Qwen3NextMTP", "Qwen3NextMultiTokenPredictor"},
        ]


def shares_head(llm):
    def look(worker):
        return checks.drafter_of(worker).model.lm_head is worker.get_model().lm_head

    return llm.collective_rpc(look)[0]


STOCK = {"on": "A2", "load_format": "dummy", "hf_overrides": {"num_hidden_layers": 2}}


@pytest.mark.v0_30
def test_upstream_qwen3_next_drafter_keeps_a_second_head(checkpoint):
    folder = checkpoint("qwen3_next")
    assert not run_engine(shares_head, folder, env=WITHOUT_PLUGIN, **STOCK, **OPTIONS)


def past_the_first_fault(job, folder, options):
    after_import(
        "vllm_ascend.patch.worker.patch_deepseek_v2",
        lambda module: setattr(module, "extract_layer_index", lambda _: 0),
    )
    return with_engine(job, folder, **STOCK | options)


@pytest.mark.v0_30
def test_upstream_longcat_fails_in_three_ways(copy_of):
    folder = copy_of("longcat")
    models.edit_tensors(folder, lambda all: [all.pop(name) for name in list(all) if "mtp" in name])
    start = functools.partial(in_process, past_the_first_fault, on="A2", env=WITHOUT_PLUGIN)
    with pytest.raises(EngineError, match="should only contain one integer"):
        run_engine(shares_head, folder, env=WITHOUT_PLUGIN, **STOCK, **OPTIONS)
    with pytest.raises(EngineError, match="no attribute 'shared_head'"):
        start(shares_head, folder, OPTIONS)
    with pytest.raises(EngineError, match="an id beyond the 6 experts"):
        start(decode, folder, {"load_format": "auto"})


@pytest.mark.parametrize(
    ("option", "options"),
    [
        ("--data-parallel-size", {"data_parallel_size": 2}),
        ("eplb_config", {"additional_config": {"eplb_config": {"dynamic_eplb": True}}}),
        ("enable_kvpp", {"additional_config": {"enable_kvpp": True}}),
        ("enable_fused_mc2", {"additional_config": {"enable_fused_mc2": 1}}),
    ],
)
def test_parallel_modes_that_longcat_refuses(checkpoint, option, options):
    with pytest.raises(EngineError, match=f"not known to be right with {option}"):
        in_process(configure, checkpoint("longcat"), options, on="A2")


def configure(folder, options):
    from vllm import EngineArgs

    EngineArgs(str(folder), enforce_eager=True, **options).create_engine_config()
