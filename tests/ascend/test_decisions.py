"""`vllm-ext-ascend serve`, asked for decisions over HTTP."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import requests
import torch

from tests.ascend.checks import EXACT, TOLERANCE, case, on_devices
from tests.mtp.reference import Reference
from tests.server.expected import prompt_ids
from tests.support import oracle
from tests.support.engine import PROMPTS
from tests.support.heads import ids_of
from tests.support.server import forked_server

QUESTIONS = {"Which?": ["red", "blue", "grey"], "Is it so?": ["yes", "no"]}
MTP = json.dumps({"method": "mtp", "num_speculative_tokens": 2})


def post(url, body):
    reply = requests.post(url, json=body, timeout=300)
    assert reply.ok, reply.text
    return reply.json()


@torch.no_grad()
def assert_decides_like(url, model, tolerance=0.005):
    for question, options in QUESTIONS.items():
        body = {"question": question, "options": options, "method": "labels"}
        reply = post(f"{url}/v1/choice", body)
        logits = model(torch.tensor([prompt_ids(question, options)])).logits[0, -1]
        expected = logits[ids_of("ABC"[: len(options)])].softmax(0).tolist()
        found = [option["probability"] for option in reply["options"]]
        assert found == pytest.approx(expected, abs=tolerance)


@pytest.mark.parametrize(
    ("on", "flags", "options"),
    [
        case("A2", "--choice", graphs=True),
        case("A2", "--tensor-parallel-size=2"),
        case("A3", '--hf-overrides={"ext_ascend": {"cache": "int8"}}'),
        case("950", "--choice"),
        case("310P", "--choice"),
        *on_devices("--choice", graphs=True),
        *on_devices("--no-enable-prefix-caching", graphs=True),
    ],
)
def test_choice(llama, tmp_path, on, flags, options):
    with forked_server(llama, tmp_path / "log", flags, on=on, env=EXACT, **options) as url:
        assert_decides_like(url, oracle.transformers_model(llama))


@pytest.mark.parametrize(("on", "options"), [case("A2"), *on_devices(graphs=True)])
def test_one_server_decides_and_generates_with_mtp(checkpoint, tmp_path, on, options):
    """Whether or not the two share a batch. tests/server/test_engines.py makes them share."""
    folder, prompt = checkpoint("longcat", own_embedding=True), PROMPTS[1]
    reference = Reference(folder)
    body = {"prompt": prompt, "max_tokens": 24, "temperature": 0, "logprobs": 0}
    body |= {"ignore_eos": True, "return_token_ids": True}
    flags = "--speculative-config", MTP, "--no-enable-prefix-caching", "--max-model-len=256"
    with (
        forked_server(folder, tmp_path / "log", *flags, on=on, **options) as url,
        ThreadPoolExecutor() as threads,
    ):
        talk = threads.submit(post, f"{url}/v1/completions", body)
        assert_decides_like(url, reference.target)
        (choice,) = talk.result()["choices"]
    tokens = choice["token_ids"]
    steps = reference.logits(prompt + tokens[:-1])[len(prompt) - 1 :].log_softmax(-1)
    expected = pytest.approx(steps[range(24), tokens].tolist(), abs=TOLERANCE["float16"])
    assert choice["logprobs"]["token_logprobs"] == expected
