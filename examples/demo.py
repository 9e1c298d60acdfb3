"""Quantize a real model, serve it with a compact head, and ask it some questions."""

import subprocess
import tempfile
from pathlib import Path
from typing import Any

import requests

from examples.probe import PROBE_ENV, PROBE_OPTIONS, weight_bytes
from examples.server import COMMAND, serving
from vllm_ext_ascend.files.shards import Checkpoint

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
QUESTIONS = {
    "What is the capital of Italy?": ["Berlin", "Rome", "Madrid", "Paris"],
    "Which of these animals lays eggs?": ["cow", "dog", "hen"],
    'Review: "A waste of money, I hated it." What is the sentiment?': ["positive", "negative"],
    "Which planet has large, bright rings?": ["Mars", "Venus", "Mercury", "Saturn"],
}


def ask(url: str, question: str, options: list[str]) -> None:
    body: dict[str, Any] = {"question": question, "options": options, "rotations": len(options)}
    reply = requests.post(f"{url}/v1/choice", json=body, timeout=600)
    reply.raise_for_status()
    answer = reply.json()
    print(f"\n{question}")
    for option in answer["options"]:
        mark = "  <-" if option["index"] == answer["selected_index"] else ""
        print(f"  {option['label']}. {option['text']:10} {option['probability']:.3f}{mark}")


def main() -> None:
    with tempfile.TemporaryDirectory() as work:
        folder, log = Path(work) / "smollm2-fp8-int4", Path(work) / "server.log"
        subprocess.run([COMMAND, "quantize", MODEL, "-o", folder], check=True)
        options = ["--choice", "--enforce-eager", "--max-model-len", "1024", *PROBE_OPTIONS]
        # BF16 logits are too coarse for a small model's close calls.
        options += ["--hf-overrides", '{"head_dtype": "float32"}']
        print("\nStarting the server, which takes about a minute on a CPU:", flush=True)
        with serving([COMMAND, "serve", folder, *options], log, PROBE_ENV) as url:
            print(log.read_text().splitlines()[0])
            for question, choices in QUESTIONS.items():
                ask(url, question, choices)
            ours = weight_bytes(url) / 2**20
    source = Checkpoint(MODEL)
    dense = sum(source.read(name).nbytes for name in source.headers()) / 2**20
    print(
        f"\nWeights in the server's memory: {ours:.0f} MiB, against {dense:.0f} MiB in BF16. "
        f"Saved: {dense - ours:.0f} MiB ({1 - ours / dense:.0%}).\nThe server has stopped."
    )


if __name__ == "__main__":
    main()
