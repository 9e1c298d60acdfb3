"""Fitted heads beside the output layer, on a real server."""

import shutil

import pytest
import torch
from pytest import approx

from tests.server.expected import CLASSES, by_file, by_fitted_head, by_text, tokens
from tests.support import models, oracle
from tests.support.engine import EngineError, configured, in_process, run_engine
from tests.support.heads import save_published_head
from tests.support.server import error_message

ENDINGS = ["xxx", "yyy", "zzz"]
QUESTION = "Which <|im_end|> ending?"


def choice(names, instructions=None):
    return {"type": "choice", "instructions": instructions, "criteria": dict.fromkeys(names)}


def test_three_heads_and_text_answer_one_request(full, folder, heads):
    questions = {
        "many": choice(CLASSES),
        "ending": choice(ENDINGS, QUESTION),
        "other": choice(["red", "blue"], "Hue?"),
        "topic": choice(ENDINGS, "It has no question of its own."),
    }
    answers = full({"state": "ab y", "questions": questions}, "/v1/systemone").json()["answers"]
    expected = [
        ("head", by_fitted_head(folder, "ab y", CLASSES)),
        ("head", by_file(folder, heads["ending"], tokens(f"{QUESTION} ab y"))),
        ("text", by_text(folder, "ab y", "Hue?", ["red", "blue"])),
        ("head", by_file(folder, heads["topic"], tokens('Text: "ab y"\nKeywords:'))),
    ]
    found = [(each["method"], list(each["probabilities"].values())) for each in answers.values()]
    assert found == [(method, approx(values, abs=2e-3)) for method, values in expected]
    assert answers["ending"]["choice"] == "yyy"


def test_the_other_routes_name_a_head(full, folder):
    expected = approx(by_fitted_head(folder, "S", CLASSES[:2]), abs=1e-4)
    reply = full({"question": "S", "options": CLASSES[:2], "head": "many"}).json()
    assert (reply["method"], [each["probability"] for each in reply["options"]]) == (
        "head",
        expected,
    )
    asked = {"type": "choice", "instructions": "", "choices": [{"value": v} for v in CLASSES[:2]]}
    body = {"input": "S", "questions": [asked | {"name": "many"}, asked], "method": "labels"}
    named, other = full(body, "/v1/decisions").json()["answers"]
    assert [each["probability"] for each in named["probabilities"]] == expected
    assert (named["method"], other["method"]) == ("head", "labels")


def test_the_same_server_writes_as_the_model_does(full, folder):
    prompt = tokens("Hello")
    body = {"prompt": prompt, "max_tokens": 4, "temperature": 0, "return_token_ids": True}
    written = full(body, "/v1/completions").json()["choices"][0]["token_ids"]
    starts = [prompt + written[:n] for n in range(4)]
    assert written == oracle.next_logits(folder, starts).argmax(1).tolist()


def test_a_head_that_knows_its_question_refuses_another(full, heads):
    def ask(instructions):
        body = {"state": "x", "questions": {"ending": choice(ENDINGS, instructions)}}
        return full(body, "/v1/systemone")

    assert ask(None).ok
    assert ask(" which <|im_end|>  ENDING").ok
    assert f"answers {QUESTION!r}, not 'Is it spam?'" in error_message(ask("Is it spam?"))


def test_an_unknown_head(full, compact, heads):
    body = {"question": "S", "options": ENDINGS, "head": "endings"}
    assert "has ending, many, topic" in error_message(full(body))
    assert 'the setting "heads"' in error_message(compact(body))


@pytest.mark.parametrize(("name", "length"), [("", 1), ("many", 1), ("many", 2), (["many"], 1)])
@pytest.mark.parametrize("more", [{}, {"ext_ascend_pass": "é"}], ids=["", "guess"])
def test_a_completion_reaches_no_head_and_no_hidden_state(full, name, length, more):
    body = {"prompt": "x", "max_tokens": length, "vllm_xargs": {"ext_ascend_head": name} | more}
    assert "for the decision routes" in error_message(full(body, "/v1/completions"))


def decide(llm):
    from vllm_ext_ascend import Decider

    (answers,) = Decider(llm).decide(["ab z"], {"q": choice(ENDINGS)})
    return answers["q"]


@pytest.mark.parametrize("on", ["cpu", "310P"])
def test_a_head_with_a_fingerprint_can_be_the_only_one(tiny, dense_head, on):
    settings = {"ext_ascend": {"head": str(dense_head)}}
    answer = run_engine(decide, tiny("llama"), on=on, hf_overrides=settings)
    expected = by_file(tiny("llama"), dense_head, tokens(f"{QUESTION} ab z"))
    assert list(answer["probabilities"].values()) == approx(expected, abs=0.01)


@pytest.mark.parametrize("more", [{}, {"weights": "int8"}], ids=["dense", "int8"])
def test_another_fine_tune_is_refused(tiny, tmp_path, dense_head, more):
    def tune(stored):
        for name in [name for name in stored if "proj" in name]:
            stored[name] += 0.2 * stored[name].std() * torch.randn_like(stored[name])

    torch.manual_seed(0)
    tuned = shutil.copytree(tiny("llama"), tmp_path / "tuned")
    models.edit_tensors(tuned, tune)
    settings = {"ext_ascend": {"heads": {"q": str(dense_head)}} | more}
    with pytest.raises(EngineError, match=r"was fitted on another checkpoint.* --url"):
        run_engine(decide, tuned, hf_overrides=settings)


def configure(folder, heads):
    with configured(folder, hf_overrides={"ext_ascend": {"heads": heads}}):
        pass


def test_only_fitted_heads_go_beside(tiny, tmp_path):
    rows = save_published_head(tmp_path / "rows", torch.ones(2, 128), [8, 9])
    with pytest.raises(EngineError, match=r"heads\.q: .* holds the model's own rows"):
        in_process(configure, tiny("llama"), {"q": rows})
