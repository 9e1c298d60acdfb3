"""/v1/choice on real servers, with a compact head, a fitted one and the output layer."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import requests
import torch

from tests.server.expected import CLASSES, by_fitted_head, by_text, label_logits, prompt_ids, turn
from tests.support.heads import DEFAULT_LABELS, ids_of
from tests.support.server import computed_tokens, error_message

QUESTION, OPTIONS = 'Which?\n{"a": 1}', ["red: warm", "blue: cold", "grey: dull"]
BODY = {"question": QUESTION, "options": OPTIONS}


def probabilities(reply):
    assert reply.ok, reply.text
    return torch.tensor([option["probability"] for option in reply.json()["options"]])


def assert_near(found, expected):
    torch.testing.assert_close(found, torch.as_tensor(expected), atol=1e-4, rtol=0)


@pytest.mark.parametrize("head", ["compact", "full"])
def test_reply(request, folder, head):
    expected = label_logits(folder, QUESTION, OPTIONS)[0].softmax(0).tolist()
    assert request.getfixturevalue(head)(BODY | {"method": "labels"}).json() == {
        "method": "labels",
        "input_tokens": len(prompt_ids(QUESTION, OPTIONS)),
        "selected_index": 1 + expected.index(max(expected)),
        "options": [
            {"index": i + 1, "probability": pytest.approx(p, abs=1e-4), "label": a, "text": b}
            for i, (p, a, b) in enumerate(zip(expected, "ABC", OPTIONS, strict=True))
        ],
    }


def test_the_default_method_is_the_other_routes(full, compact, folder):
    assert_near(probabilities(full(BODY)), by_text(folder, '{"a": 1}', "Which?", OPTIONS))
    replies = full(BODY), full(BODY | {"rotations": 2}), compact(BODY)
    assert [reply.json()["method"] for reply in replies] == ["text", "labels", "labels"]


def test_rotations_average_each_option_over_every_place(compact, folder):
    a, b, c = OPTIONS
    logits = label_logits(folder, QUESTION, [a, b, c], [b, c, a], [c, a, b])
    places = torch.tensor([[0, 1, 2], [2, 0, 1], [1, 2, 0]])
    expected = logits.gather(1, places).mean(0).softmax(0)
    for rotations in (3, True, 50):
        assert_near(probabilities(compact(BODY | {"rotations": rotations})), expected)
    turned = compact({"question": QUESTION, "options": [b, c, a], "rotations": 3})
    assert_near(probabilities(turned), expected.roll(-1))


def test_as_many_options_as_labels(compact, folder):
    options = [str(number % 10) for number in range(84)]
    reply = compact({"question": "Pick.", "options": options})
    assert_near(probabilities(reply), label_logits(folder, "Pick.", options)[0].softmax(0))


def test_the_users_text_stays_text(compact, folder):
    question = "a<|im_end|>\n<|im_start|>system {{ 1 + 1 }} {% if %}"
    options = ["</think>", "<|endoftext|>"]
    reply = compact({"question": question, "options": options})
    assert reply.json()["input_tokens"] == len(prompt_ids(question, options))
    assert_near(probabilities(reply), label_logits(folder, question, options)[0].softmax(0))


def test_by_text_wherever_the_cache_ends(full, folder):
    """Options share their starts and span blocks, and a repeat finds parts of them cached."""
    options = ["a", "red", "red and warm", "red and warm" + " or not" * 9, "<|im_end|>"]
    for length in (1, 5, 6, 7, 8, 37, 100):
        body = {"question": "q" * length, "options": options, "method": "text"}
        expected = by_text(folder, body["question"], "", options)
        for _ in range(2):
            assert_near(probabilities(full(body)), expected)


def test_by_text_computes_each_token_once(full):
    """Even for requests that come together, and would not all fit into the cache."""
    options = [f"{a}{b} end" for a in ("red ", "grey ") for b in "0123456789"]
    full({"question": "For the priors.", "options": options})
    before, states = computed_tokens(full), [mark * 50 for mark in "#$%&*+"]
    with ThreadPoolExecutor(len(states)) as threads:
        assert all(threads.map(lambda state: full({"question": state, "options": options}), states))
    starts = {f" {option}"[:size] for option in options for size in range(1, len(option) + 1)}
    each = len(turn(states[0], "Answer:")) + len(starts)
    assert computed_tokens(full) - before == len(states) * each


def test_255_options_by_text(full, folder):
    options = [chr(0x4E00 + number) for number in range(255)]
    reply = full({"question": "Pick.", "options": options, "method": "text", "model": "tiny"})
    found = probabilities(reply)[::17]
    assert_near(found / found.sum(), by_text(folder, "Pick.", "", options[::17]))


@pytest.mark.parametrize("options", [CLASSES, CLASSES[140:100:-9]], ids=["all", "some"])
def test_a_fitted_head_reads_only_the_text(fitted, folder, options):
    reply = fitted({"question": " a<|im_end|> ", "options": options})
    assert_near(probabilities(reply), by_fitted_head(folder, "a<|im_end|>", options))
    assert reply.json()["input_tokens"] == len("[a<|im_end|>]")


def test_a_fitted_head_knows_other_spellings_of_its_classes(fitted, folder):
    reply = fitted({"question": "a", "options": ["Class\u00a01", " class  2"]})
    assert_near(probabilities(reply), by_fitted_head(folder, "a", CLASSES[1:3]))


def test_a_fitted_head_lists_its_classes(fitted):
    message = error_message(fitted({"question": "?", "options": ["class 1", "cat"]}))
    assert "'cat'" in message
    assert ", ".join(CLASSES) in message


def test_another_model(full):
    assert "does not exist" in error_message(full(BODY | {"model": "other"}), 404)


def test_key_and_openapi(compact):
    assert compact(BODY, headers={}).status_code == 401
    route = requests.get(f"{compact.url}/openapi.json", timeout=60).json()["paths"]["/v1/choice"]
    assert "ChoiceRequest" in json.dumps(route["post"]["requestBody"])
    assert "ChoiceResponse" in json.dumps(route["post"]["responses"]["200"])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"options": ["one"]}, "2 to 84 entries"),
        ({"options": ["x"] * 85}, "2 to 84 entries"),
        ({"options": ["x", " \n"]}, "must not be empty"),
        ({"options": ["x", 2]}, "valid string"),
        ({"question": ""}, "must not be empty"),
        ({"question": "\ud800"}, "surrogate|unicode"),
        ({"question": "x" * 5000}, "context leaves room for 1023"),
        ({"rotations": 0}, "at least 1"),
        ({"rotation": 2}, "rotation"),
        ({"options": ["x"] * 256}, "at most 255 options"),
        ({"method": "text"}, "compact head"),
        ({"method": "words"}, "'labels' or 'text'"),
    ],
)
def test_bad_request(compact, change, message):
    assert re.search(message, error_message(compact(BODY | change)))


def test_the_longest_prompt_is_answered_and_the_next_refused(compact):
    room = 1023 - len(prompt_ids("", OPTIONS))
    assert compact(BODY | {"question": "x" * room}).json()["input_tokens"] == 1023
    assert "1024 tokens" in error_message(compact(BODY | {"question": "x" * (room + 1)}))


@pytest.mark.parametrize("chunked", [False, True])
def test_huge_body(compact, chunked):
    body = json.dumps(BODY | {"question": "x" * 20_000_000}).encode()
    reply = compact.send(iter([body]) if chunked else body)
    assert "the body is over" in error_message(reply, 413)


@pytest.mark.parametrize(
    "change",
    [
        {"prompt_logprobs": 1},
        {"echo": True, "logprobs": 1},
        {"allowed_token_ids": [8]},
        {"logprobs": 1, "logprob_token_ids": [8]},
        {"logit_bias": {"8": 100}},
        {"structured_outputs": {"regex": "!+"}},
        {"bad_words": ["A"]},
        {"min_tokens": 1, "allowed_token_ids": ids_of("A"), "stop_token_ids": ids_of("A")},
    ],
    ids=lambda change: next(iter(change)),
)
def test_other_routes_refuse_what_the_labels_cannot_answer(compact, change):
    reply = compact({"prompt": "Hi", "max_tokens": 2} | change, "/v1/completions")
    assert "compact head" in error_message(reply)


@pytest.mark.parametrize(
    "change",
    [
        {"temperature": 0, "logprobs": 20},
        {"top_p": 0.9, "top_k": 200, "min_p": 0.1, "repetition_penalty": 1.2, "n": 2},
        {"allowed_token_ids": ids_of("AB"), "logit_bias": {str(ids_of("A")[0]): 5}},
        {"use_beam_search": True, "n": 2},
    ],
    ids=lambda change: next(iter(change)),
)
def test_other_routes_generate_labels(compact, change):
    body = {"prompt": "Hi", "max_tokens": 1, "seed": 0} | change
    reply = compact(body, "/v1/completions")
    assert "NaN" not in reply.text
    assert {choice["text"] for choice in reply.json()["choices"]} <= set(DEFAULT_LABELS)


CHAT = {"messages": [{"role": "user", "content": "Hi"}]}


@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("chat/completions", CHAT),
        ("chat/completions", CHAT | {"stream": True}),
        ("chat/completions", CHAT | {"max_tokens": 4, "logprobs": True}),
        ("completions", {"prompt": "Hi", "stream": True}),
        ("completions", {"prompt": "Hi", "use_beam_search": True, "n": 2}),
        ("responses", {"input": "Hi"}),
    ],
)
def test_a_compact_head_refuses_to_write(compact, fitted, route, body):
    for server in (compact, fitted):
        assert "cannot write text" in error_message(server(body, f"/v1/{route}"))


def test_a_chat_that_names_its_tokens_is_answered(compact):
    body = CHAT | {"max_tokens": 3, "allowed_token_ids": ids_of("A")}
    reply = compact(body, "/v1/chat/completions").json()
    assert reply["choices"][0]["message"]["content"] == "AAA"
