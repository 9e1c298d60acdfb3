"""Quantize a real model, serve it, and ask it some questions."""

import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import requests

from benchmarks.questions import MODEL, load_questions
from examples.probe import PROBE_ENV, PROBE_OPTIONS, weight_bytes
from examples.server import COMMAND, serving
from vllm_ext_ascend.files.shards import Checkpoint

# A state, which may be empty, a question about it, and the options.
QUESTIONS = [
    ("", "What is the capital of Italy?", ["Berlin", "Rome", "Madrid", "Paris"]),
    ("", "Which of these animals lays eggs?", ["cow", "dog", "hen"]),
    ('Review: "A waste of money, I hated it."', "What is the sentiment?", ["positive", "negative"]),
    ("", "Which planet has large, bright rings?", ["Mars", "Venus", "Mercury", "Saturn"]),
]


def ask(url: str, state: str, instructions: str, options: list[str]) -> dict[str, Any]:
    question = {"type": "choice", "instructions": instructions, "criteria": dict.fromkeys(options)}
    body: dict[str, Any] = {"state": state, "questions": {"q": question}}
    reply = requests.post(f"{url}/v1/systemone", json=body, timeout=600)
    reply.raise_for_status()
    return reply.json()["answers"]["q"]


def show(url: str) -> None:
    for state, instructions, options in QUESTIONS:
        answer = ask(url, state, instructions, options)
        print("\n" + f"{state} {instructions}".strip())
        for option, probability in answer["probabilities"].items():
            print(f"  {option:10} {probability:.3f}{'  <-' * (option == answer['choice'])}")
    quiz = load_questions()
    with ThreadPoolExecutor(16) as threads:
        right = sum(
            threads.map(lambda q: ask(url, "", q.text, q.options)["choice"] == q.answer, quiz)
        )
    print(f"\nOf all {len(quiz)} questions in benchmarks/questions.txt, it gets {right} right.")


def main() -> None:
    with tempfile.TemporaryDirectory() as work:
        folder, log = Path(work) / "smollm2-fp8-int4", Path(work) / "server.log"
        options = ["--scheme", "fp8_int4", "--no-calibrate"]
        subprocess.run([COMMAND, "quantize", MODEL, "-o", folder, *options], check=True)
        options = ["--enforce-eager", "--max-model-len", "1024", *PROBE_OPTIONS]
        print("\nStarting the server, which takes about a minute on a CPU:", flush=True)
        with serving([COMMAND, "serve", folder, *options], log, PROBE_ENV) as url:
            print(log.read_text().splitlines()[0])
            show(url)
            ours = weight_bytes(url) / 2**20
    source = Checkpoint(MODEL)
    dense = sum(source.read(name).nbytes for name in source.headers()) / 2**20
    print(
        f"\nWeights in the server's memory: {ours:.0f} MiB, against {dense:.0f} MiB in BF16. "
        f"Saved: {dense - ours:.0f} MiB ({1 - ours / dense:.0%}).\nThe server has stopped."
    )


if __name__ == "__main__":
    main()
