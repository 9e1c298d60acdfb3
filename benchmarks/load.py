"""Load two real servers with good, bad and abandoned requests, and check every answer."""

import argparse
import contextlib
import json
import random
import socket
import statistics
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import numpy as np
import psutil
import requests

from benchmarks.questions import load_questions
from benchmarks.timing import default_device, describe, print_table
from examples.server import COMMAND, serving
from tests.support import models, wemm
from vllm_ext_ascend.quantizer.convert import quantize

# Growth from the middle third of the run to the last that still counts as flat.
FLAT = 1.02


@dataclass
class Call:
    """A request. A good one's `answer` is what it gets alone; a bad one has none."""

    url: str
    body: dict[str, Any]
    answer: np.ndarray | None = None

    def post(self) -> requests.Response:
        return requests.post(self.url, json=self.body, timeout=300)

    def abandon(self, after: float, share: float) -> None:
        """Send this share of the body, wait, and hang up."""
        address, body = urlsplit(self.url), json.dumps(self.body).encode()
        head = (
            f"POST {address.path} HTTP/1.1\r\nHost: {address.netloc}\r\n"
            f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n"
        )
        with socket.create_connection((address.hostname, address.port or 80)) as connection:
            connection.sendall(head.encode() + body[: int(share * len(body))])
            time.sleep(after)


def numbers(reply: dict[str, Any]) -> np.ndarray:
    if "options" in reply:
        return np.array([option["probability"] for option in reply["options"]])
    if "data" in reply:
        return np.array(reply["data"][0]["embedding"])
    return np.array(reply["choices"][0]["logprobs"]["token_logprobs"])


def make_calls(chooser: str, embedder: str) -> tuple[list[Call], list[Call]]:
    choice, complete = f"{chooser}/v1/choice", f"{chooser}/v1/completions"
    embed, good = f"{embedder}/v1/embeddings", []
    greedy = {"temperature": 0, "max_tokens": 1, "logprobs": 1}
    for turn, question in enumerate(load_questions()[::4]):
        body = {"question": question.text, "options": question.options, "rotations": 1 + turn % 2}
        good += [Call(choice, body), Call(embed, {"input": question.text})]
        good += [Call(complete, {"prompt": question.text, **greedy})]
    for call in good:
        call.answer = numbers(call.post().json())
    broken = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    bad = [
        Call(choice, {"question": "?", "options": ["alone"]}),
        Call(choice, {"question": "x" * 2000, "options": ["a", "b"]}),
        Call(choice, {"question": "x" * 500_000, "options": ["a", "b"]}),
        Call(choice, {"options": 3}),
        Call(complete, {"prompt": "x", "prompt_logprobs": 1}),
        Call(embed, {"input": ""}),
        Call(embed, {"input": "x", "dimensions": 7}),
        Call(embed, {"messages": [{"role": "user", "content": [broken]}]}),
    ]
    return good, bad


def outcome(call: Call, good: list[Call]) -> str:
    try:
        reply = call.post()
    except requests.RequestException as error:
        return f"FAILED: {type(error).__name__}"
    if call.answer is None:
        return "refused" if 400 <= reply.status_code < 500 else f"FAILED: {reply.status_code}"
    if not reply.ok:
        return f"FAILED: {reply.status_code}"
    # Batching moves an answer a little, but it must stay nearer to its own than to any other.
    found = numbers(reply.json())
    gaps = {
        id(other): np.linalg.norm(found - other.answer)
        for other in good
        if other.url == call.url and other.answer is not None and other.answer.shape == found.shape
    }
    own = gaps.pop(id(call), np.inf)
    return "right" if own < min(gaps.values(), default=0) / 4 else "FAILED: another answer"


def client(seed: int, good: list[Call], bad: list[Call], end: float) -> Counter[tuple[str, str]]:
    dice, counts = random.Random(seed), Counter[tuple[str, str]]()
    while time.monotonic() < end:
        roll = dice.random()
        call = dice.choice(bad if roll < 0.1 else good)
        if roll > 0.9:
            call.abandon(dice.random() / 10, dice.choice((0.5, 1)))
        counts[urlsplit(call.url).path, "abandoned" if roll > 0.9 else outcome(call, good)] += 1
    return counts


def resident_mib() -> float:
    servers = psutil.Process().children(recursive=True)
    return sum(process.memory_info().rss for process in servers) / 2**20


def run(urls: list[str], clients: int, seconds: int) -> bool:
    good, bad = make_calls(*urls)
    end, memory = time.monotonic() + seconds, []
    with ThreadPoolExecutor(clients) as threads:
        jobs = [threads.submit(client, seed, good, bad, end) for seed in range(clients)]
        while time.monotonic() < end:
            memory.append(resident_mib())
            time.sleep(1)
    counts = sum((job.result() for job in jobs), Counter[tuple[str, str]]())
    print(f"\n{clients} clients for {seconds} s on small random models. ", end="")
    print(f"{describe(default_device())}\n")
    print_table(["Route", "Outcome", "Requests"], ([*key, counts[key]] for key in sorted(counts)))
    thirds = [statistics.median(part) for part in np.array_split(memory, 3)]
    print("Resident MiB of both servers, by third:", *(f"{size:.0f}" for size in thirds))
    healthy = all(requests.get(f"{url}/health", timeout=60).ok for url in urls)
    failed = any(result.startswith("FAILED") for _, result in counts)
    return healthy and not failed and thirds[2] <= FLAT * thirds[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--seconds", type=int, default=240)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as servers:
        work = Path(folder)
        models.llama(work / "llama")
        quantize(str(work / "llama"), work / "chooser")
        wemm.save_dense(work / "wemm")
        wemm.save_published(work / "wemm", work / "embedder")
        options = ["--enforce-eager", "--max-model-len", "512"]
        if default_device().type != "cpu":
            options += ["--gpu-memory-utilization", "0.25"]
        urls = [
            # The servers share the cores, so their threads must not spin while they wait.
            servers.enter_context(
                serving(
                    [COMMAND, "serve", work / name, *options, *own],
                    work / f"{name}.log",
                    {"OMP_WAIT_POLICY": "PASSIVE"},
                )
            )
            for name, own in (("chooser", ["--choice", "--dtype", "float32"]), ("embedder", []))
        ]
        passed = run(urls, arguments.clients, arguments.seconds)
    sys.exit(0 if passed else "error: the load test failed")


if __name__ == "__main__":
    main()
