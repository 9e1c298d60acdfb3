"""Fitted heads that change while a server runs, and the metrics of decisions."""

import hashlib
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from pytest import approx
from safetensors import safe_open
from safetensors.torch import load_file, save

from tests.server.expected import CLASSES, by_fitted_head, by_text, model, save_fitted_head, tokens
from tests.support.engine import run_engine
from tests.support.server import counter, error_message, until

ANY_CLASS = {"type": "choice"}


def put(folder, name, shift=0, **metadata):
    """Replace a head in one step, and return its hash."""
    save_fitted_head(folder / "next", shift, **metadata)
    digest = hashlib.sha256((folder / "next").read_bytes()).hexdigest()
    (folder / "next").rename(folder / f"{name}.safetensors")
    return digest


@pytest.fixture
def serve(full, watched):
    def serve(shift=0, **metadata):
        digest = put(watched, "live", shift, **metadata)
        until(lambda: full.heads().get("live", {}).get("hash") == digest)
        return digest

    yield serve
    (watched / "live.safetensors").unlink()
    until(lambda: "live" not in full.heads())


def ask(full, **questions):
    return full({"state": "S", "questions": questions}, "/v1/systemone")


def metric(full, name):
    return counter(full.get("/metrics").text, f"vllm:{name}")


def test_each_answer_is_of_one_version_and_names_it(full, folder, serve):
    shifts, stop = {serve(): 0}, threading.Event()

    def client(_):
        replies = []
        while not stop.is_set():
            replies.append(ask(full, live=ANY_CLASS).json()["answers"]["live"])
        return replies

    with ThreadPoolExecutor(4) as threads:
        clients = threads.map(client, range(4))
        try:
            shifts |= {serve(shift): shift for shift in (1, 2, 0, 3)}
        finally:
            stop.set()
        answers = [answer for replies in clients for answer in replies]
    expected = {h: by_fitted_head(folder, "S", CLASSES, shift) for h, shift in shifts.items()}
    assert len({answer["head_hash"] for answer in answers}) > 1
    for answer in answers:
        assert (answer["head"], list(answer["probabilities"])) == ("live", CLASSES)
        assert [*answer["probabilities"].values()] == approx(
            expected[answer["head_hash"]], abs=1e-4
        )


def test_a_bad_file_leaves_the_old_head_serving(full, watched, serve, heads):
    def refused():
        return metric(full, 'ext_ascend_head_files_total\\S*outcome="refused"')

    digest, file = serve(), watched / "live.safetensors"
    tensors, about = load_file(heads["topic"]), safe_open(heads["topic"], "pt").metadata()
    another_models = save(tensors | {"probe_states": 1.2 * tensors["probe_states"]}, about)
    for content in (file.read_bytes()[:-9], another_models):
        before = refused()
        (watched / "next").write_bytes(content)
        (watched / "next").rename(file)
        until(lambda before=before: refused() == before + 1)
        assert ask(full, live=ANY_CLASS).json()["answers"]["live"]["head_hash"] == digest
    assert f"'live' stays as it was: {file} was fitted on another" in full.log.read_text()

    shutil.copy(file, new := watched / "new.safetensors")
    until(lambda: "new" in full.get("/v1/heads").json()["refused"])
    assert "'new' is not served" in error_message(ask(full, new={"type": "noul"}))
    new.unlink()
    until(lambda: ask(full, new={"type": "noul"}).ok)


def test_a_threshold_is_for_a_probability_among_all_classes(full, folder, serve):
    found = dict(zip(CLASSES, by_fitted_head(folder, "S", CLASSES), strict=True))
    *_, second, first = sorted(found, key=found.get)
    threshold = (found[first] + found[second]) / 2
    digest = serve(threshold=str(threshold), question="Which?")
    about = {"question": "Which?", "classes": CLASSES, "threshold": threshold, "hash": digest}
    assert full.heads()["live"] == {"name": "live", **about}
    below = metric(full, "ext_ascend_decisions_below_threshold_total")
    for criteria, clears in ((None, True), ({first: None}, True), ({second: None}, False)):
        answer = ask(full, live=ANY_CLASS | {"criteria": criteria}).json()["answers"]["live"]
        assert answer["clears_threshold"] is clears
    assert metric(full, "ext_ascend_decisions_below_threshold_total") == below + 1
    assert "clears_threshold" not in ask(full, many=ANY_CLASS).json()["answers"]["many"]

    source = {"method": "head", "head": "live", "head_hash": digest, "clears_threshold": True}
    reply = full({"state": "S", "head": "live"}).json()
    assert source.items() <= reply.items()
    assert reply["options"][reply["selected_index"] - 1]["text"] == first
    body = {"input": "S", "questions": [ANY_CLASS | {"name": "live"}]}
    (answer,) = full(body, "/v1/decisions").json()["answers"]
    assert (source | {"choice": first}).items() <= answer.items()


def test_a_question_that_just_misses_a_head_is_refused(full):
    assert "'many' only in case" in error_message(ask(full, Many={"type": "noul"}))
    assert "'many' only in case" in error_message(full({"state": "S", "head": "MANY"}))
    assert "has no options" in error_message(ask(full, other=ANY_CLASS))
    assert full.get("/v1/heads").ok


def test_a_decision_counts_once_and_not_as_a_request(full):
    stock = ["request_success_total", "prompt_tokens_total", "generation_tokens_total"]
    stock += ["time_to_first_token_seconds_count", "e2e_request_latency_seconds_count"]
    ours = [
        'ext_ascend_decisions_total{class="",head="",method="text"',
        'ext_ascend_decisions_total{class="class 7",head="many",method="head"',
        "ext_ascend_decision_seconds_count",
        "ext_ascend_decision_confidence_count",
    ]
    inner = ["ext_ascend_decision_prompt_tokens_total", "prefix_cache_queries_total"]

    def counts():
        page = full.get("/metrics").text
        return [counter(page, f"vllm:{name}") for name in stock + ours + inner]

    before = counts()
    options = {f"option {n}": None for n in range(20)}
    ask(full, q=ANY_CLASS | {"criteria": options}, many=ANY_CLASS | {"criteria": {"Class 7": None}})
    assert full({"prompt": [5, 6, 7], "max_tokens": 1}, "/v1/completions").ok
    *added, tokens, queries = (new - old for old, new in zip(before, counts(), strict=True))
    assert added == [1, 3, 1, 1, 1, 1, 1, 2, 2]
    assert queries - tokens == 3


@pytest.mark.parametrize(
    ("text", "state", "question"),
    [
        ("Dull. Why?\n\nIs it good?", "Dull. Why?", "Is it good?"),
        ('"Dull." Is it good?', '"Dull."', "Is it good?"),
        ("Is it good? Dull. Long.", "Dull. Long.", "Is it good?"),
        ("Rate this:\nDull", "Dull", "Rate this:"),
        ("Which team? It is lost. Can I get one?", "It is lost. Can I get one?", "Which team?"),
        ("It is lost. Can I get one?", "It is lost. Can I get one?", ""),
        ("Is it good?", "Is it good?", ""),
    ],
)
def test_choice_finds_the_question_in_its_text(full, folder, text, state, question):
    expected = approx(by_text(folder, state, question, ["red", "blue"]), abs=1e-4)
    for body in ({"question": text}, {"state": state, "question": question or None}):
        reply = full(body | {"options": ["red", "blue"]}).json()
        assert [option["probability"] for option in reply["options"]] == expected


def replace_and_fit(llm, folder):
    from vllm_ext_ascend import Decider
    from vllm_ext_ascend.decisions.fitting.local import LocalModel
    from vllm_ext_ascend.decisions.fitting.wire import SetupRequest

    decider, found = Decider(llm), []
    for shift in range(3):
        put(folder, "live", shift)
        (answers,) = decider.decide(["S"], {"live": ANY_CLASS})
        found.append([*answers["live"]["probabilities"].values()])
    return found, LocalModel("", llm).setup(SetupRequest(classes=["no", "yes"])).rows


@pytest.mark.parametrize(
    "on", ["A2", *(pytest.param(on, marks=getattr(pytest.mark, on)) for on in ("cuda", "npu"))]
)
def test_with_graphs_on_two_ranks(tiny, tmp_path, on):
    settings = {"ext_ascend": {"heads": str(tmp_path), "allow_fitting": True}}
    options = {"graphs": True, "tensor_parallel_size": 2 if on == "A2" else 1}
    found, rows = run_engine(
        replace_and_fit, tiny("llama"), tmp_path, on=on, hf_overrides=settings, **options
    )
    assert found == [
        approx(by_fitted_head(tiny("llama"), "S", CLASSES, n), abs=0.01) for n in range(3)
    ]
    stored = model(tiny("llama")).lm_head.weight[[tokens(" No")[0], tokens(" Yes")[0]]]
    assert rows == [approx(row, abs=1e-3) for row in stored.tolist()]
