"""`head --fit` and `evaluate`, through a running server."""

import json
import re

import pytest
import torch
from pytest import approx
from safetensors import safe_open
from safetensors.torch import load_file

from tests.cli.test_fit import CLEAN
from tests.server.expected import by_file, by_text, model, tokens, turn
from tests.support.server import error_message


@pytest.fixture
def fit(cli, full, tmp_path):
    def run(content, *options, **expected):
        (tmp_path / "a.csv").write_bytes(
            content if isinstance(content, bytes) else content.encode()
        )
        words = "--fit", tmp_path / "a.csv", "-o", tmp_path / "head", *full.remote
        return cli("head", *words, *options, **expected)

    return run


def test_the_rows_classify_new_text(fit, folder, tmp_path):
    content = CLEAN.replace("text,label", "Q,A").encode("utf-16-be")
    options = "--text-column=Q", "--label-column=A", "--encoding=utf-16-be"
    output = fit(content, "--prompt", "Say {text}", *options)
    assert re.search(r"accuracy 100.0%, calibration error 0.\d+\n", output)
    assert "18 examples are too few; it needs about 59" in output
    metadata = safe_open(tmp_path / "head", "pt").metadata()
    assert (metadata["format_version"], metadata["prompt"]) == ("3", "Say {text}")
    assert json.loads(metadata["classes"]) == ["xxx", "yyy", "zzz"]
    assert "threshold" not in metadata
    found = [by_file(folder, tmp_path / "head", tokens(f"Say abba, {end}")) for end in "xyz"]
    assert torch.tensor(found).diagonal().min() > 0.7


def test_the_printed_threshold_is_in_the_file(fit, tmp_path):
    rows = [f"{n} {end},{end * 3}\n" for end in "xy" for n in range(32)]
    output = fit("text,label\n" + "".join(rows), "--prompt", "{text}")
    threshold = float(safe_open(tmp_path / "head", "pt").metadata()["threshold"])
    assert f"threshold {threshold:.3f}," in output


def test_labels_at_random_are_called_chance(fit):
    rows = [f"{'q' * n} x,{'ab'[n * n % 7 % 2]}\n" for n in range(20)]
    output = fit("text,label\n" + "".join(rows), "--prompt", "Say {text}")
    assert "no better than chance" in output
    assert "threshold" not in output


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (
            f"{CLEAN}{'long' * 300},xxx\n",
            ["--prompt", "Say {text}"],
            "line 20: the prompt has 1204",
        ),
        (CLEAN, ["--prompt", "{text}<think>{question}", "--question", "?"], "control token"),
        (CLEAN, ["--api-key", "wrong"], "answers 401; give its key"),
        (CLEAN, ["another/model"], "is tiny, not another/model"),
    ],
    ids=["long", "control token", "key", "model"],
)
def test_what_only_the_server_can_refuse(fit, tmp_path, content, options, message):
    assert message in fit(content, *options, fails=True)
    assert not (tmp_path / "head").exists()


def test_evaluate_measures_what_the_server_answers(cli, full, folder, tmp_path):
    rows = [(f"{'a' * n} {end}", name) for end, name in ("xp", "yq") for n in range(1, 5)]
    (tmp_path / "a.csv").write_text("text,label\n" + "".join(f"{t},{c}\n" for t, c in rows))
    words = tmp_path / "a.csv", "--question", "End?", "--json", "-o", tmp_path / "head"
    result = json.loads(cli("evaluate", *words, *full.remote))
    found = torch.tensor([by_text(folder, text, "End?", "pq") for text, _ in rows])
    right = (found.argmax(1) == torch.arange(8) // 4).float().mean().item()
    assert (result["model"], result["methods"]["text"]["accuracy"]) == ("tiny", approx(right))
    assert load_file(tmp_path / "head")["weight"].shape == (2, 128)


@torch.no_grad()
def test_the_server_gives_the_models_rows_and_states(full, folder):
    setup = full({"classes": ["no", "yes"], "question": "Q?"}, "/v1/heads/setup").json()
    rows = model(folder).lm_head.weight[[tokens(" No")[0], tokens(" Yes")[0]]]
    torch.testing.assert_close(torch.tensor(setup["rows"]), rows, atol=1e-5, rtol=0)
    body = {"prompt": setup["prompts"][0], "text": "S"}
    state = model(folder).model(torch.tensor([turn("S\n\nQ?", "Answer:")]))[0][0, -1]
    assert full(body, "/v1/heads/hidden_state").json()["values"] == approx(state.tolist(), abs=1e-3)
    assert full(body, "/v1/heads/hidden_state", headers={}).status_code == 401
    chat = {"prompt": "{text}", "question": None, "chat": [[10**6], []]}
    assert "vocabulary" in error_message(full(body | {"prompt": chat}, "/v1/heads/hidden_state"))


def test_hidden_states_are_off_unless_allowed(cli, compact, tmp_path):
    body = {"prompt": {"prompt": "{text}", "question": None, "chat": None}, "text": "S"}
    assert "allow_fitting" in error_message(compact(body, "/v1/heads/hidden_state"), 403)
    (tmp_path / "a.csv").write_text(CLEAN)
    words = "evaluate", "tiny", tmp_path / "a.csv", "--question", "End?", *compact.remote
    assert "allow_fitting" in cli(*words, "-o", tmp_path / "head", fails=True)
    methods = json.loads(cli(*words, "--json", "--samples", 6))["methods"]
    assert ["refusal" in each for each in methods.values()] == [True, False, True]
