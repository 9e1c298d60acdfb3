"""Compressed models through a real server on a CPU, against stock vLLM and llama.cpp."""

import argparse
import contextlib
import functools
import json
import math
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import requests
import torch

from benchmarks.checkpoints import FOLDER, MODELS, original, quantized
from benchmarks.results import Result, table
from benchmarks.servers import REST_SECONDS, stock_command
from benchmarks.timing import describe
from examples.probe import PROBE_ENV, weight_bytes
from examples.server import COMMAND, serving
from vllm_ext_ascend.files.shards import Checkpoint

ROOT = Path(__file__).parent.parent
LLAMA_PYTHON = ROOT / "build" / "llama" / "bin" / "python"
MODES = {"compiled": [], "eager": ["--enforce-eager"]}
OPTIONS = ["--max-model-len", "512", "--max-num-seqs", "16", "--no-enable-prefix-caching"]
OPTIONS += ["--served-model-name", "model", "--worker-extension-cls", "benchmarks.step.StepProbe"]
# Clients, tokens of each prompt, and new tokens for each.
LOADS = {"1 client": (1, 2, 32), "16 clients": (16, 2, 20), "prefill": (1, 500, 1)}
BF16, STOCK_W4A16, LLAMA = "stock vLLM, BF16", "stock vLLM, W4A16", "llama.cpp, Q4_0"
RIVALS = {"bf16": BF16, "w4a16": STOCK_W4A16, "llama.cpp": LLAMA}
# llama.cpp always rounds activations, so beside it we ask for the same.
ROUNDED = "w4a16, int8 activations"
SETTINGS = {
    "fp8_int4": [],
    "w4a16": ["--quantization", "ext_ascend"],
    ROUNDED: ["--hf-overrides", json.dumps({"ext_ascend": {"activations": "int8"}})],
}
# Our side, its rival, and the least ratio under each load.
Pair = tuple[str, str, Sequence[float | None]]
PAIRS: dict[str, list[Pair]] = {
    "smollm2-360m": [
        ("fp8_int4", BF16, (2, 1.1, 1)),
        ("w4a16", STOCK_W4A16, (1.3, 1, 1)),
        (ROUNDED, LLAMA, (None, None, None)),
    ],
    "smollm2-1.7b": [
        ("fp8_int4", BF16, (2.5, 1.1, 1)),
        ("w4a16", STOCK_W4A16, (1.3, 1, 1)),
        (ROUNDED, LLAMA, (0.8, None, 1.2)),
    ],
    "granite": [("w4a16", BF16, (1.5, None, None))],
}
Generate = Callable[[list[list[int]], int], object]


def complete(url: str, prompts: list[list[int]], new_tokens: int) -> None:
    def ask(prompt: list[int]) -> None:
        body: dict[str, Any] = {"prompt": prompt, "max_tokens": new_tokens}
        body |= {"ignore_eos": True, "temperature": 0}
        requests.post(f"{url}/v1/completions", json=body, timeout=1800).raise_for_status()

    with ThreadPoolExecutor(len(prompts)) as clients:
        list(clients.map(ask, prompts))


def matmul_seconds(url: str) -> float:
    reply = requests.post(f"{url}/collective_rpc", json={"method": "matmul_seconds"}, timeout=600)
    reply.raise_for_status()
    return float(reply.json()["results"][0])


def server(model: str, side: str, mode: str) -> contextlib.AbstractContextManager[str]:
    if side in (BF16, STOCK_W4A16):
        folder = original(model) if side == BF16 else quantized(model, "w4a16")
        command, env = stock_command(str(folder))
    else:
        checkpoint = quantized(model, side.split(",")[0])
        command, env = [COMMAND, "serve", checkpoint, *SETTINGS[side]], PROBE_ENV
    log = FOLDER / f"{model} {side} {mode}.log"
    return serving([*command, *OPTIONS, *MODES[mode]], log, env)


@contextlib.contextmanager
def llama(model: str) -> Iterator[Generate]:
    paths = original(model), FOLDER / f"{model}-q4_0.gguf"
    command = [LLAMA_PYTHON, "-m", "benchmarks.llama_cpp", *paths, torch.get_num_threads()]
    log, pipe = FOLDER / f"{model} llama.cpp.log", subprocess.PIPE
    with (
        log.open("w") as errors,
        subprocess.Popen(
            list(map(str, command)), cwd=ROOT, stdin=pipe, stdout=pipe, stderr=errors, text=True
        ) as worker,
    ):

        def generate(prompts: list[list[int]], new_tokens: int) -> None:
            print(json.dumps([prompts, new_tokens]), file=worker.stdin, flush=True)
            if not (worker.stdout and worker.stdout.readline()):
                raise RuntimeError(f"llama.cpp stopped; see {log}")

        yield generate


def speeds(sides: Mapping[str, Generate], load: str, rounds: int) -> dict[str, float]:
    """Return each side's tokens a second: the median of its turns, after a short one."""
    clients, length, new_tokens = LOADS[load]
    prompts = torch.randint(100, 40_000, (clients, length)).tolist()
    for generate in sides.values():
        generate(prompts, min(new_tokens, 2))
    times = defaultdict(list)
    for _ in range(rounds):
        for side, generate in sides.items():
            time.sleep(REST_SECONDS)
            start = time.perf_counter()
            generate(prompts, new_tokens)
            times[side].append(time.perf_counter() - start)
    tokens = clients * max(length, new_tokens)
    return {side: tokens / statistics.median(turns) for side, turns in times.items()}


def absent_rivals() -> dict[str, str]:
    absent = {}
    if not LLAMA_PYTHON.exists():
        absent[LLAMA] = f"`make llama` builds {LLAMA_PYTHON}"
    if torch.backends.cpu.get_cpu_capability() != "AVX512":
        absent[STOCK_W4A16] = "its kernel needs AVX-512"
    return absent


def measure(
    model: str, pair: Pair, loads: Sequence[str], modes: Sequence[str], rounds: int
) -> Iterator[Result]:
    """In each mode the two sides run together and take turns. Each counts in its fastest mode."""
    ours, rival, targets = pair
    best: dict[tuple[str, str], float] = defaultdict(float)
    for mode in modes:
        with contextlib.ExitStack() as stack:
            starts = {side: server(model, side, mode) for side in (ours, rival) if side != LLAMA}
            with ThreadPoolExecutor(2) as threads:
                urls = dict(
                    zip(starts, threads.map(stack.enter_context, starts.values()), strict=True)
                )
            sides: dict[str, Generate] = {
                s: functools.partial(complete, u) for s, u in urls.items()
            }
            resident = weight_bytes(urls[ours]) / 2**20
            if rival == LLAMA:
                sides[LLAMA] = stack.enter_context(llama(model))
            for load in loads:
                for side, speed in speeds(sides, load, rounds).items():
                    print(f"{model}, {mode}, {load}: {side}: {speed:.2f} tokens/s", file=sys.stderr)
                    best[side, load] = max(best[side, load], speed)
            if rival == LLAMA:
                best[ours, "alone"] = max(best[ours, "alone"], 1 / matmul_seconds(urls[ours]))
    work = f"{model} {ours}"
    for load, target in zip(LOADS, targets, strict=True):
        if load in loads:
            yield Result(work, load, rival, "tokens/s", best[ours, load], best[rival, load], target)
    if rival == BF16:
        dense = sum(math.prod(h.shape) for h in Checkpoint(MODELS[model]).headers().values())
        yield Result(work, "resident weights", "BF16", "MiB", resident, dense / 2**19)
    if rival == LLAMA and "1 client" in loads:
        alone, theirs = best[ours, "alone"], best[rival, "1 client"]
        yield Result(f"{work}, matmuls alone", "1 client", rival, "tokens/s", alone, theirs)


def results(
    models: Sequence[str] = tuple(PAIRS),
    rivals: Sequence[str] = tuple(RIVALS),
    loads: Sequence[str] = tuple(LOADS),
    modes: Sequence[str] = tuple(MODES),
    rounds: int = 5,
) -> Iterator[Result]:
    torch.manual_seed(0)
    FOLDER.mkdir(parents=True, exist_ok=True)
    for rival, why in absent_rivals().items():
        print(f"Left out: {rival}; {why}", file=sys.stderr)
    present = {RIVALS[name] for name in rivals} - absent_rivals().keys()
    for model in models:
        for pair in PAIRS[model]:
            if pair[1] in present:
                yield from measure(model, pair, loads, modes, rounds)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=PAIRS, default=list(PAIRS))
    parser.add_argument("--rivals", nargs="+", choices=RIVALS, default=list(RIVALS))
    parser.add_argument("--loads", nargs="+", choices=LOADS, default=list(LOADS))
    parser.add_argument("--modes", nargs="+", choices=MODES, default=list(MODES))
    parser.add_argument("--rounds", type=int, default=5)
    measured = results(**vars(parser.parse_args()))
    print(describe(torch.device("cpu")), table(measured), sep="\n\n")
