"""Serve real models on vllm-ascend over a test double: one in block FP8, and one with experts."""

import re
import shlex
import tempfile
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from examples import demo_experts
from examples.models import download
from examples.probe import PROBE_ENV, PROBE_OPTIONS, weight_bytes
from examples.server import COMMAND, answer, serving
from tests.support import ascend, float_layouts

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


def show(command: Sequence[str], folder: Path, dense: int, env: Mapping[str, str]) -> None:
    """`dense` is the size of the weights in BF16."""
    program, log = COMMAND.with_name(command[0]), folder.with_name("server.log")
    print(f"$ {shlex.join([*command, folder.name, *QUICK])}", flush=True)
    env = {**PROBE_ENV, **env, "TORCH_COMPILE_DISABLE": "1"}
    with serving([program, *command[1:], folder, *QUICK, *PROBE_OPTIONS], log, env) as url:
        print()
        for kind, kernel in re.findall(r"\] Layer (\S+): (.*)", log.read_text()):
            print(f"  {kind:20} {kernel}", flush=True)
        held = weight_bytes(url)
        print(f"\n  Weights in memory: {held / 2**20:.0f} MiB, {held / dense:.2f} of BF16")
        print("  That includes the embedding, which the checkpoint keeps in BF16.")
        with ThreadPoolExecutor() as threads:
            answers = threads.map(answer, [url] * len(QUESTIONS), QUESTIONS)
            for question, text in zip(QUESTIONS, answers, strict=True):
                print(f"\n  > {question}\n  {text}", flush=True)


def main() -> None:
    original = download(MODEL)
    dense = (original / "model.safetensors").stat().st_size
    with tempfile.TemporaryDirectory() as scratch:
        print(f"Writing {MODEL} in FP8 blocks of 128 × 128, as Qwen and DeepSeek publish theirs")
        folder = float_layouts.save(original, Path(scratch) / "smollm2-fp8")
        print("\n== vllm-ascend's engine, on a test double of the Atlas A2 (a few minutes) ==")
        show(["vllm", "serve"], folder, dense, ascend.environment("A2"))
        print("\n== The same checkpoint on vLLM's CPU engine, with our kernels ==")
        show([COMMAND.name, "serve"], folder, dense, {})
        print("\n== A mixture of experts as int8, on two ranks of the A2's test double ==")
        demo_experts.show(Path(scratch))
    print(f"\n{NO_NPU}")


if __name__ == "__main__":
    main()
