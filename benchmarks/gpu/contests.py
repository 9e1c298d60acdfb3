"""What the GPU benchmark asks of its servers, and the ratio that each answer should reach."""

import functools
import random
import string
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from unittest import mock

import requests
import torch
import transformers

from benchmarks import wemm
from benchmarks.gpu.servers import CLASSES, folder_of
from benchmarks.results import Result
from benchmarks.timing import default_device, race
from examples.probe import weight_bytes
from vllm_ext_ascend import WeMMEmbedding, ops

Urls = Callable[[str], str]
# Clients, tokens of each prompt, and new tokens for each.
LOADS = {
    "1 client": (1, 32, 128),
    "16 clients": (16, 32, 128),
    "128 clients": (128, 32, 128),
    "prefill": (4, 2048, 1),
}
ROUNDS, DECISIONS, DECISION_TOKENS, TEXTS, TEXT_TOKENS = 3, 128, 300, 256, 128


def post(url: str, **body: Any) -> Any:
    reply = requests.post(url, json=body, timeout=300)
    if not reply.ok:
        raise RuntimeError(reply.text)
    return reply.json()


def complete(url: str, clients: int, length: int, new_tokens: int) -> None:
    """One request holds all the prompts, so that they start together. None is in the cache."""
    prompts = [random.choices(range(1000, 40_000), k=length) for _ in range(clients)]
    post(
        f"{url}/v1/completions",
        prompt=prompts,
        max_tokens=new_tokens,
        ignore_eos=True,
        temperature=0,
    )


def rates(calls: Mapping[str, Callable[[], object]], count: int) -> dict[str, float]:
    seconds = race(calls, default_device(), ROUNDS, turn_seconds=0)
    return {side: count / time for side, time in seconds.items()}


def generation(
    url: Urls, work: str, ours: str, targets: Mapping[str, Mapping[str, float]]
) -> Iterator[Result]:
    """`targets` holds the least ratios, by the rival and then by the load."""
    for load, (clients, length, new_tokens) in LOADS.items():
        calls = {
            side: functools.partial(complete, url(side), clients, length, new_tokens)
            for side in (ours, *targets)
        }
        rate = rates(calls, clients * (new_tokens if new_tokens > 1 else length))
        for rival, least in targets.items():
            yield Result(work, load, rival, "tokens/s", rate[ours], rate[rival], least.get(load))


def dense(url: Urls) -> Iterator[Result]:
    level = dict.fromkeys(LOADS, 1.0)
    bf16 = {"1 client": 1.5, "prefill": 1.4}
    targets = {"BF16": bf16, "fp8_per_channel": level, "Humming's int8": level}
    yield from generation(url, "Qwen3-8B, int8", "int8", targets)


def experts(url: Urls) -> Iterator[Result]:
    work, rival = "Qwen3-30B-A3B, int4", "FP8 experts"
    yield from generation(url, work, "int4", {rival: {"16 clients": 1.3}})
    ours, theirs = (weight_bytes(url(side)) / 2**30 for side in ("int4", rival))
    yield Result(work, "resident weights", rival, "GiB", ours, theirs, most=0.6)


def decisions(url: Urls) -> Iterator[Result]:
    """The rival is the fastest stock server, which answers `/v1/systemone` itself."""
    vocabulary = transformers.AutoTokenizer.from_pretrained(folder_of("Qwen3-8B")).get_vocab()
    words = sorted(word[1:] for word in vocabulary if word[0] == "Ġ" and word[1:].isalpha())
    words = [word for word in words if word.isascii()]  # After a space, each is one token.
    question = {"type": "choice", "instructions": "What does the customer want?"}
    questions = {"intent": question | {"criteria": dict.fromkeys(CLASSES)}}

    def decide(address: str) -> None:
        def ask(state: str) -> None:
            post(f"{address}/v1/systemone", model="model", state=state, questions=questions)

        states = [" ".join(random.choices(words, k=DECISION_TOKENS)) for _ in range(DECISIONS)]
        with ThreadPoolExecutor(32) as clients:
            list(clients.map(ask, states))

    calls = {side: functools.partial(decide, url(side)) for side in ("int8", "fp8_per_channel")}
    ours, theirs = rates(calls, DECISIONS).values()
    work, rival = "Qwen3-8B, int8, a fitted head", "vLLM's /v1/systemone, fp8_per_channel"
    yield Result(work, "20 options", rival, "decisions/s", ours, theirs, 2)


def drafts(url: Urls) -> Iterator[Result]:
    sides = "int4 draft head", "FP8 draft head"

    def steps_a_second(side: str, clients: int) -> float:
        complete(url(side), clients, 32, 64)
        (seconds,) = post(f"{url(side)}/collective_rpc", method="draft_seconds")["results"]
        return 1 / float(seconds)

    for side in sides:
        post(f"{url(side)}/collective_rpc", method="time_drafts")
    for load in ("1 client", "16 clients"):
        ours, theirs = (steps_a_second(side, LOADS[load][0]) for side in sides)
        yield Result(f"Qwen3-Next, {sides[0]}", load, sides[1], "draft steps/s", ours, theirs, 1)


def embeddings(url: Urls) -> Iterator[Result]:
    address = url("WeMM")
    model = WeMMEmbedding.from_pretrained(folder_of("WeMM-2B"), device_map=default_device())

    def texts() -> list[str]:
        """The model's tokenizer reads bytes."""
        return ["".join(random.choices(string.digits, k=TEXT_TOKENS)) for _ in range(TEXTS)]

    def served() -> None:
        post(f"{address}/v1/embeddings", input=texts(), encoding_format="base64")

    def released() -> torch.Tensor:
        with mock.patch.object(ops, "linear", wemm.expand_and_multiply):
            return model.encode(texts(), batch_size=32, show_progress_bar=False)

    ours, theirs = rates({"ours": served, "theirs": released}, TEXTS).values()
    rival = "Transformers, decoding at each call"
    yield Result("WeMM-2B, fp8_int4", f"{TEXT_TOKENS} tokens", rival, "texts/s", ours, theirs, 4)
