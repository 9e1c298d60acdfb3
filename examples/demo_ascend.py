"""Serve a real model in int4: on vllm-ascend over a test double of the NPU, then on the CPU."""

import re
import shlex
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import requests

from examples.server import COMMAND, serving
from tests.support import ascend

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = (
    "What is the capital of France?",
    "Who wrote Romeo and Juliet?",
    "What is the largest planet in the solar system?",
)
# These only shorten the start. No flag names the plugin or the format.
QUICK = ["--enforce-eager", "--max-model-len", "256", "--max-num-batched-tokens", "256"]
NO_NPU = (
    "No NPU ran. vllm-ascend's platform, worker and runner were real, but a test double computed\n"
    "each Ascend operator on this CPU, so this says nothing about an NPU's speed."
)


def answer(url: str, question: str) -> str:
    body: dict[str, Any] = {"messages": [{"role": "user", "content": question}], "temperature": 0}
    body |= {"max_tokens": 16, "stop": ".", "include_stop_str_in_output": True}
    reply = requests.post(f"{url}/v1/chat/completions", json=body, timeout=900)
    reply.raise_for_status()
    return str(reply.json()["choices"][0]["message"]["content"])


def show(folder: Path, flags: Sequence[str], env: Mapping[str, str]) -> None:
    words, log = [*QUICK, *flags], folder.with_name("server.log")
    print(f"$ vllm serve {folder.name} {shlex.join(words)}", flush=True)
    command: list[str | Path] = [COMMAND.with_name("vllm"), "serve", folder, *words]
    with serving(command, log, {**env, "TORCH_COMPILE_DISABLE": "1"}) as url:
        print()
        for kind, kernel in re.findall(r"\] Layer (\S+): (.*)", log.read_text()):
            print(f"  {kind:20} {kernel}", flush=True)
        with ThreadPoolExecutor() as threads:
            answers = threads.map(answer, [url] * len(QUESTIONS), QUESTIONS)
            for question, text in zip(QUESTIONS, answers, strict=True):
                print(f"\n  > {question}\n  {text}", flush=True)


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch) / "smollm2-int4"
        words = ["quantize", MODEL, "--scheme", "w4a16", "-o", folder.name]
        print(f"$ {COMMAND.name} {shlex.join(words)}", flush=True)
        subprocess.run([COMMAND, *words], cwd=scratch, check=True)
        print("\n== vllm-ascend's engine, on a test double of the Atlas A2 (a few minutes) ==")
        show(folder, [], ascend.environment("A2"))
        print(f"\n{NO_NPU}\n\n== The same checkpoint on vLLM's CPU engine, with our kernels ==")
        show(folder, ["--quantization", "ext_ascend"], {})


if __name__ == "__main__":
    main()
