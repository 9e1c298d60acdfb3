"""Settings that a drafter cannot take, in `serve --dry-run` and at start-up."""

import contextlib
import io
import json
import re
import shutil

import pytest

from tests.draft import jobs
from tests.support import models
from tests.support.engine import EngineError, run_engine
from tests.support.tokenizer import tiny_tokenizer
from vllm_ext_ascend.cli import main
from vllm_ext_ascend.draft.vocab import write_draft_vocab
from vllm_ext_ascend.errors import InputError

INT4 = {"draft_head": "int4"}


def dry_run(folder, speculative, settings=INT4):
    options = ["--hf-overrides", json.dumps({"ext_ascend": settings})]
    options += ["--speculative-config", json.dumps(speculative)] if speculative else []
    with contextlib.redirect_stderr(io.StringIO()) as errors:
        if main(["serve", str(folder), "--dry-run", *options]):
            raise InputError(errors.getvalue())


def start(folder, speculative, settings=INT4):
    asked = speculative and speculative | {"num_speculative_tokens": 2}
    run_engine(print, folder, speculative_config=asked, hf_overrides={"ext_ascend": settings})


both_ways = pytest.mark.parametrize("attempt", [dry_run, start])


@pytest.mark.parametrize(
    "name", ["qwen3_next", "longcat", "qwen3_5", "deepseek_v3", "eagle", "phi"]
)
def test_dry_run_accepts_what_starts(pair, vocabulary, name, capsys):
    dry_run(*pair(name), INT4 | {"draft_vocab": vocabulary([1, 299])})
    assert '"draft_head": "int4"' in capsys.readouterr().out


@both_ways
@pytest.mark.parametrize(
    ("name", "advice"), [("deepseek_v3", '"method": "mtp"'), ("llama", '"model": "SMALLER_MODEL"')]
)
def test_advice_suits_the_model(pair, attempt, name, advice):
    with pytest.raises((InputError, EngineError), match=f"draft_head needs a drafter.*{advice}"):
        attempt(pair(name)[0], None)


@both_ways
def test_a_method_without_a_head(pair, attempt):
    with pytest.raises((InputError, EngineError), match="with ngram, which copies its drafts"):
        attempt(pair("llama")[0], {"method": "ngram"})


@both_ways
def test_eagle3_is_known_by_its_name(pair, tmp_path, attempt):
    target, drafter = pair("eagle")
    folder = shutil.copytree(drafter["model"], tmp_path / "Llama-EAGLE3")
    with pytest.raises((InputError, EngineError), match="with eagle3, which scores a draft vocab"):
        attempt(target, {"model": str(folder)})


@pytest.mark.parametrize(
    ("config", "speculative", "message"),
    [
        ({"hidden_size": 200}, {}, "a multiple of 16, not 200"),
        ({"model_type": "medusa"}, {}, "medusa, which has heads of its own"),
        ({"architectures": ["DFlash2DraftModel"]}, {}, "DFlash2, which reads the head itself"),
        ({"draft_vocab_size": 64}, {"method": "dspark"}, "has a vocabulary of its own"),
        ({"use_ordered_embeddings": True}, {"method": "mtp"}, "picks rows by centroids"),
        ({"logits_mup_width_multiplier": 4}, {"method": "mtp"}, "multiplies by its head itself"),
        ({}, {"draft_lm_head_quantization": "fp8"}, "both replace the head"),
        ({}, {"use_heterogeneous_vocab": True}, "the drafter has others; drop draft_vocab"),
        ({}, {"method": "mtp", "model": None}, "the model has no MTP layers"),
        ({}, {"model": "/absent"}, "/absent is not a folder"),
    ],
)
def test_reasons(pair, vocabulary, tmp_path, config, speculative, message):
    target, drafter = pair("llama")[0], tmp_path / "drafter"
    drafter.mkdir()
    shutil.copy(target / "config.json", drafter)
    models.edit_config(drafter, **config)
    with pytest.raises(InputError, match=re.escape(message)):
        dry_run(
            target, {"model": str(drafter)} | speculative, INT4 | {"draft_vocab": vocabulary([1])}
        )


@pytest.mark.parametrize(
    ("token_ids", "message"),
    [([], "is empty"), ([4, 9, 4], "duplicate id 4"), ([4, 300], "300, out of range")],
)
def test_bad_vocabulary(pair, vocabulary, token_ids, message):
    with pytest.raises(InputError, match=message):
        dry_run(*pair("llama"), {"draft_vocab": vocabulary(token_ids)})


def test_vocabulary_of_another_tokenizer(pair, tmp_path):
    other, path = tiny_tokenizer(), tmp_path / "vocab.safetensors"
    other.add_tokens(["<new>"])
    write_draft_vocab(path, [5, len(other) - 1], 300, other)
    with pytest.raises(EngineError, match="belongs to another tokenizer"):
        jobs.run(jobs.draft, pair("llama"), settings={"draft_vocab": str(path)})


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"draft_head": "int8"}, 'draft_head must be "int4"'),
        ({"draft_vocab": "absent"}, "draft_vocab names absent"),
    ],
)
def test_bad_settings(pair, settings, message):
    with pytest.raises(InputError, match=message):
        dry_run(*pair("llama"), settings)


AUTO = {"draft_length": "auto"}


@pytest.mark.parametrize(
    ("speculative", "message"),
    [
        (None, "draft_length needs a drafter"),
        ({"method": "ngram", "model": None}, "but not with ngram"),
        ({"num_speculative_tokens_per_batch_size": [[1, 8, 2]]}, "which sets the length too"),
        ({"enable_adaptive_verification": True}, "trims the drafts by a rule of its own"),
        ({"parallel_drafting": True}, "makes all its drafts in one pass"),
    ],
)
def test_drafters_whose_length_cannot_be_chosen(pair, speculative, message):
    folder, drafter = pair("llama")
    with pytest.raises(InputError, match=message):
        dry_run(folder, speculative and drafter | speculative, AUTO)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pipeline_parallel_size": 2}, "--pipeline-parallel-size, whose steps overlap"),
        pytest.param(
            {"env": {"VLLM_USE_V2_MODEL_RUNNER": "1"}},
            "which always makes all its drafts",
            marks=pytest.mark.v0_30,
        ),
    ],
)
def test_engines_whose_length_cannot_be_chosen(pair, options, message):
    with pytest.raises(EngineError, match=message):
        jobs.run(print, pair("llama"), settings=AUTO, **options)
