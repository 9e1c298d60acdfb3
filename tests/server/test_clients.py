"""/v1/systemone and /v1/decisions, as their clients use them."""

import gzip
import json
import re
import socket
import subprocess
import sys
import time
from urllib.parse import urlsplit

import pytest
import requests
from pytest import approx

from tests.server.expected import CLASSES, by_fitted_head, by_text, label_logits
from tests.support.server import computed_tokens, counter, error_message

typesafe_sdk = pytest.importorskip("typesafe_sdk")
zstd = pytest.importorskip("backports.zstd")

STATE = {"from": "Zoë", "body": "word " * 30}
TEXT = json.dumps(STATE, ensure_ascii=False)
QUESTIONS = {
    "spam": {"type": "noul", "instructions": "Spam?", "criteria": {"true": "an advert"}},
    "team": {
        "type": "choice",
        "instructions": "Who?",
        "criteria": {"a_b": None, "c": "dd", "e": ""},
    },
    "mood": {"type": "score", "instructions": ["How?"], "criteria": ["low", "mid", "high"]},
}
BODY = {"state": STATE, "questions": QUESTIONS}
YES_OR_NO = {"type": "noul", "instructions": "?"}


def sdk(server):
    return typesafe_sdk.TypeSafeClient(base_url=server.url, api_key="sesame", timeout=120)


def test_the_sdk_with_its_defaults(full, folder):
    reply = sdk(full).system_one(state=STATE, questions=QUESTIONS)
    yes, _ = by_text(folder, TEXT, "Yes means: an advert\nSpam?", ["Yes", "No"])
    teams = by_text(folder, TEXT, "Who?", ["a b", "c: dd", "e"])
    moods = by_text(folder, TEXT, '["How?"]', ["low", "mid", "high"])
    team, mood, mode = reply.choices["team"], reply.scores["mood"], moods.index(max(moods))
    assert (reply.model, len(reply.request_id)) == ("tiny", 32)
    assert reply.nouls["spam"].noul == approx(yes, abs=1e-4)
    assert team.probabilities == approx(dict(zip(["a_b", "c", "e"], teams, strict=True)), abs=1e-4)
    assert team.choice == ["a_b", "c", "e"][teams.index(max(teams))]
    assert team.confidence == approx((3 * max(teams) - 1) / 2, abs=1e-3)
    assert mood.score == approx(moods[1] + 2 * moods[2], abs=1e-3)
    assert list(mood.legend.values()) == ["low", "mid", "high"]
    spread = sum(p * abs(level - mode) for level, p in enumerate(moods))
    assert mood.confidence == approx(max(0, 1 - 1.5 * spread), abs=1e-3)


def test_the_sdk_compresses_a_long_body(full):
    questions = {f"{'long name ' * 30}{number}": YES_OR_NO for number in range(5)}
    reply = sdk(full).system_one(state="x", questions=questions)
    assert reply.raw_http_response.request.headers["content-encoding"] == "zstd"
    assert reply.answers.keys() == questions.keys()


def test_models_are_listed_for_both_kinds_of_client(full):
    listed = sdk(full).models.list()
    assert [model.name for model in listed.models] == ["tiny"]
    assert [card["id"] for card in listed.raw_http_response.json()["data"]] == ["tiny"]


def test_jevbench_check(full, tmp_path):
    options = ["--url", f"{full.url}/v1/systemone", "--model", "tiny", "--api-key-env", "KEY"]
    command = [sys.executable, "-m", "jevbench", "check", *options]
    result = subprocess.run(command, env={"KEY": "sesame"}, cwd=tmp_path, capture_output=True)
    assert result.returncode == 0, result.stdout + result.stderr


def test_decisions(full, folder):
    levels = [{"label": "low", "description": "bad"}, {"label": "high"}]
    parts = [{"type": "input_text", "text": text} for text in "ab"]
    body = {
        "model": "tiny",
        "input": [{"role": "user", "content": parts}, {"role": "user", "content": "c"}],
        "questions": [
            {"type": "predicate", "instructions": "Is it?", "name": "is"},
            {"type": "choice", "instructions": "Q", "choices": [{"value": True}, {"value": "x"}]},
            {"type": "score", "instructions": "Q", "levels": levels},
        ],
    }
    reply = full(body, "/v1/decisions").json()
    (yes, _), (true, x), (low, high) = (
        [approx(p, abs=1e-4) for p in by_text(folder, "a\nb\n\nc", *question)]
        for question in (
            ("Is it?", ["Yes", "No"]),
            ("Q", ["true", "x"]),
            ("Q", ["low: bad", "high"]),
        )
    )
    assert reply["answers"] == [
        {"type": "predicate", "name": "is", "probability": yes, "method": "text"},
        {
            "type": "choice",
            "name": None,
            "method": "text",
            "choice": True if true.expected > x.expected else "x",
            "probabilities": [
                {"value": True, "probability": true},
                {"value": "x", "probability": x},
            ],
            "confidence": true if true.expected > x.expected else x,
        },
        {
            "type": "score",
            "name": None,
            "method": "text",
            "score": high,
            "probabilities": [
                {"value": 0, "label": "low", "probability": low},
                {"value": 1, "label": "high", "probability": high},
            ],
            "confidence": low if low.expected > high.expected else high,
        },
    ]
    assert reply["usage"]["total_tokens"] == reply["usage"]["input_tokens"] + 3


def choose(server, state, names):
    question = {"type": "choice", "criteria": dict.fromkeys(names)}
    reply = server({"state": state, "questions": {"q": question}}, "/v1/systemone")
    return reply.json()["answers"]["q"]["probabilities"]


def test_a_compact_head_uses_labels_whatever_the_order(compact, folder):
    first, second = label_logits(folder, "S", ["x", "y"], ["y", "x"])
    x, y = ((first + second.flip(0)) / 2).softmax(0).tolist()
    assert choose(compact, "S", "yx") == approx({"x": x, "y": y}, abs=1e-4)
    assert choose(compact, "S", "abcdef") == approx(choose(compact, "S", "fbdcea"), abs=1e-5)


def test_a_fitted_head(fitted, folder):
    expected = by_fitted_head(folder, "S", CLASSES[:3])
    assert list(choose(fitted, "S", CLASSES[:3]).values()) == approx(expected, abs=1e-4)
    assert "class 149" in error_message(fitted(BODY, "/v1/systemone"))


def test_without_a_state_the_question_is_the_evidence(full, folder):
    body = {"state": "", "questions": {"q": {"type": "noul", "instructions": "Is ice cold?"}}}
    found = full(body, "/v1/systemone").json()["answers"]["q"]["noul"]
    assert found == approx(by_text(folder, "Is ice cold?", "", ["Yes", "No"])[0], abs=1e-4)


def test_the_state_is_read_once_and_priors_are_kept(full):
    questions = {str(n): {"type": "noul", "instructions": f"Number {n}?"} for n in range(10)}
    counts = [computed_tokens(full)]
    for letter in "uv":
        assert full({"state": letter * 800, "questions": questions}, "/v1/systemone").ok
        counts.append(computed_tokens(full))
    first, second = counts[1] - counts[0], counts[2] - counts[1]
    assert 800 < second < 820 + 10 * 30  # Only its number and what follows is a question's own.
    assert first - second > 20 * 3


def many(count, question=YES_OR_NO):
    return {"questions": dict.fromkeys(map(str, range(count)), question)}


def options(count):
    return {"type": "choice", "criteria": dict.fromkeys(f"{n} x" for n in range(count))}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (many(0), "at least 1"),
        (many(201), "at most 200 questions"),
        (many(1, options(256)), "at most 255 options"),
        (many(1, options(9000)), "at most 255 options"),
        (many(17, options(255)), "4335 options in all"),
        (many(16, options(255)) | {"state": "x" * 900}, "over 2097152 tokens in all"),
        (many(1, {"type": "score", "criteria": ["x"] * 11}), "at most 10 levels"),
        (many(1, {"type": "choice", "criteria": {" ": None, "a": None}}), "has no text"),
        (many(1, {"type": "box"}), "'noul', 'choice', 'score'"),
        ({"state": "x" * 2000}, "context leaves room"),
        ({"state": {"a": "\ud800"}}, "surrogate"),
        ({"state": 3}, "a string, an object or an array"),
        ({"assets": {"a": {"type": "image"}}}, "text only"),
        (dict.fromkeys(map(str, range(999))), "1001 fields"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_request(full, change, message):
    before = computed_tokens(full)
    assert message in error_message(full(BODY | change, "/v1/systemone"))
    assert computed_tokens(full) == before


def test_a_long_list_is_one_error(full):
    message = error_message(full({"question": "?", "options": [0] * 100_000}))
    assert message.startswith("1 validation error")
    assert "at most 255 options, not 100000" in message


@pytest.mark.parametrize(
    ("encoding", "data", "status", "message"),
    [
        ("zstd", zstd.compress(b" " * 10**7), 413, "the body is over"),
        ("gzip", gzip.compress(b" " * 10**7), 413, "the body is over"),
        ("zstd", zstd.compress(b"{}")[:-1], 400, "not valid zstd"),
        ("gzip", b"{}", 400, "not valid gzip"),
        ("br", b"{}", 415, "zstd or gzip"),
        ("identity", b"[" * 10**5, 400, "parsing|JSON"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_body(full, encoding, data, status, message):
    reply = full.send(data, "/v1/systemone", **{"Content-Encoding": encoding})
    assert re.search(message, error_message(reply, status))


@pytest.mark.parametrize("share", [0.5, 1])
def test_hanging_up_is_no_server_error(full, share):
    def counted(status):
        metrics = requests.get(f"{full.url}/metrics", timeout=60).text
        return counter(
            metrics, f'http_requests_total{{handler="/v1/systemone"\\S*status="{status}"'
        )

    body = json.dumps({"state": "h" * 400, **many(8, options(255))}).encode()
    head = (
        "POST /v1/systemone HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer sesame\r\n"
        f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n"
    )
    before, tokens = counted("..."), computed_tokens(full)
    with socket.create_connection(("127.0.0.1", urlsplit(full.url).port)) as connection:
        connection.sendall(head.encode() + body[: int(share * len(body))])
        while share == 1 and computed_tokens(full) == tokens:
            time.sleep(0.05)
    while counted("...") == before:
        time.sleep(0.05)
    assert counted("5xx") == 0
    assert "Traceback" not in full.log.read_text()


def test_start_up_warms_up_and_warns_of_chat(full, compact):
    assert 5 <= counter(full.first_metrics, "vllm:ext_ascend_decision_engine_requests_total") < 12
    assert counter(full.first_metrics, "vllm:ext_ascend_decisions_total") == 0
    assert re.search(r"Decisions are warmed up after [\d.]+ s", full.log.read_text())
    assert "refuses to chat" in compact.log.read_text()
    assert "refuses to chat" not in full.log.read_text()
