"""Whatever decisions derive from the weights ends with them."""

import json

import pytest
import requests
from pytest import approx

from tests.server.expected import by_text
from tests.server.test_engines import OPTIONS, SERVING
from tests.support import models
from tests.support.engine import run_engine
from tests.support.server import error_message, forked_server

STATE = "s" * 140  # It fills a block of the prefix cache, which outlives a reload.
BY_TEXT = {"q": {"type": "choice", "criteria": dict.fromkeys(OPTIONS)}}
BY_HEAD = {"ending": {"type": "choice", "criteria": dict.fromkeys(["xxx", "yyy", "zzz"])}}


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    models.llama(folder := tmp_path_factory.mktemp("other"), seed=1)
    return folder


def decide_around_a_reload(llm, other):
    from vllm_ext_ascend import Decider

    decider = Decider(llm)
    (before,) = decider.decide([STATE], BY_TEXT)
    llm.collective_rpc("reload_weights", kwargs={"weights_path": str(other)})
    (after,) = decider.decide([STATE], BY_TEXT)
    return [list(answers["q"]["probabilities"].values()) for answers in (before, after)]


def test_a_decider_drops_its_priors(tiny, other):
    found = run_engine(decide_around_a_reload, tiny("llama"), other, **SERVING)
    assert found == [
        approx(by_text(f, STATE, "", OPTIONS), abs=1e-4) for f in (tiny("llama"), other)
    ]


def test_a_server_drops_its_priors_and_checks_its_heads_again(tiny, other, dense_head, tmp_path):
    first, heads = tiny("llama"), {"ending": str(dense_head)}
    options = ["--dtype", "float32"]
    options += ["--hf-overrides", json.dumps({"ext_ascend": {"heads": heads}})]
    with forked_server(first, tmp_path / "log", *options, env={"VLLM_SERVER_DEV_MODE": "1"}) as url:

        def ask(questions):
            body = {"state": STATE, "questions": questions}
            return requests.post(f"{url}/v1/systemone", json=body, timeout=120)

        for folder in (first, other, first):
            call = {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}}
            assert requests.post(f"{url}/collective_rpc", json=call, timeout=120).ok
            found = ask(BY_TEXT).json()["answers"]["q"]["probabilities"]
            assert [*found.values()] == approx(by_text(folder, STATE, "", OPTIONS), abs=1e-4)
            if folder == first:
                assert ask(BY_HEAD).ok
            else:
                assert "was fitted on another checkpoint" in error_message(ask(BY_HEAD))
