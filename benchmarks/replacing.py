"""Replace a fitted head under 16 clients, and beside a chat. Other options go to the server."""

import argparse
import contextlib
import hashlib
import json
import statistics
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import requests
import torch
from transformers import AutoConfig

from benchmarks.decisions import post
from benchmarks.timing import default_device, describe, print_table, verdict
from examples.server import COMMAND, serving
from vllm_ext_ascend.head.file import Wording, write_fitted_head

PARTS, CLASSES = ("clients", "chat"), 77


class Versions:
    """Each version chooses another row, which only its own list of classes calls right."""

    def __init__(self, model: str, folder: Path) -> None:
        self._config, self._folder = AutoConfig.from_pretrained(model).get_text_config(), folder
        self.hashes: list[str] = []

    def put(self) -> None:
        number, stage = len(self.hashes), self._folder / "next"
        bias = 9 * torch.eye(CLASSES)[number % CLASSES]
        classes = [f"{number} right" if score else f"{n}" for n, score in enumerate(bias)]
        rows = torch.randn(CLASSES, self._config.hidden_size) / 1000, bias
        write_fitted_head(stage, *rows, classes, Wording("{text}"), None, self._config.vocab_size)
        self.hashes.append(hashlib.sha256(stage.read_bytes()).hexdigest())
        stage.rename(self._folder / "live.safetensors")

    def replace(self, url: str) -> float:
        """Return the seconds until the next version is served."""
        self.put()
        start = time.perf_counter()
        while self.hashes[-1] not in requests.get(f"{url}/v1/heads", timeout=60).text:
            time.sleep(0.1)
        return time.perf_counter() - start


@contextlib.contextmanager
def repeating(call: Callable[[], Any], threads: int) -> Iterator[list[Any]]:
    """Yield a list that gets every result. An error is raised at the end."""
    stop, results = threading.Event(), []

    def repeat(_: int) -> None:
        while not stop.is_set():
            results.append(call())

    with ThreadPoolExecutor(threads) as pool:
        running = pool.map(repeat, range(threads))
        try:
            yield results
        finally:
            stop.set()
        list(running)


def clients(url: str, versions: Versions, times: int) -> list[object]:
    body = {"state": "Hello", "questions": {"live": {"type": "choice"}}}
    with repeating(lambda: post(f"{url}/v1/systemone", body)["answers"]["live"], 16) as answers:
        waits = [versions.replace(url) for _ in range(times)]
    mixed = sum(a["choice"] != f"{versions.hashes.index(a['head_hash'])} right" for a in answers)
    return [times, len(answers), len({a["head_hash"] for a in answers}), mixed, f"{max(waits):.1f}"]


def chat(url: str, versions: Versions, rounds: int) -> list[object]:
    def talk() -> float:
        body = {"messages": [{"role": "user", "content": "Tell me about the sea."}]}
        start = time.perf_counter()
        post(f"{url}/v1/chat/completions", body | {"max_tokens": 96, "ignore_eos": True})
        return time.perf_counter() - start

    def put() -> None:
        versions.put()
        time.sleep(1)

    talk()
    ratios = []
    for _ in range(rounds):
        with repeating(put, 1):
            busy = talk()
        versions.replace(url)
        ratios.append(talk() / busy)
    ratio = statistics.median(ratios)
    return [f"{ratio:.3f}×", f"{min(ratios):.2f} to {max(ratios):.2f}", verdict(ratio, 0.97)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--times", type=int, default=100)
    parser.add_argument("--rounds", type=int, default=9, help="of chat")
    arguments, options = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as folder:
        (versions := Versions(arguments.model, Path(folder))).put()
        command = [str(COMMAND), "serve", arguments.model, "--enforce-eager", *options]
        command += ["--hf-overrides", json.dumps({"ext_ascend": {"heads": folder}})]
        with serving([*command, "--max-model-len", "1024"], Path(folder) / "log") as url:
            print(f"\n{' '.join([arguments.model, *options])}. {describe(default_device())}\n")
            if "clients" in arguments.parts:
                header = ["Replacements", "Answers", "Versions seen", "Mixed", "Longest wait, s"]
                print_table(header, [clients(url, versions, arguments.times)])
            if "chat" in arguments.parts:
                header = ["Chat's speed at a replacement a second", "Range", "Target"]
                print_table(header, [chat(url, versions, arguments.rounds)])


if __name__ == "__main__":
    main()
