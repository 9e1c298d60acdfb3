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
from typing import Any, NamedTuple

import requests
import torch

from benchmarks.checkpoints import FOLDER, MODELS, original, quantized
from benchmarks.results import Result, table
from benchmarks.servers import REST_SECONDS, VLLM_SERVE, stock_command
from benchmarks.timing import describe
from examples.probe import PROBE_ENV, weight_bytes
from examples.server import serving
from vllm_ext_ascend.files.shards import Checkpoint

ROOT = Path(__file__).parent.parent
LLAMA_PYTHON = ROOT / "build" / "llama" / "bin" / "python"
MODES = {"compiled": [], "eager": ["--enforce-eager"]}
OPTIONS = ["--max-model-len", "512", "--max-num-batched-tokens", "512", "--max-num-seqs", "16"]
OPTIONS += ["--no-enable-prefix-caching", "--served-model-name", "model"]
OPTIONS += ["--worker-extension-cls", "benchmarks.step.StepProbe"]
# Clients, tokens of each prompt, and new tokens for each.
LOADS = {"1 client": (1, 2, 32), "16 clients": (16, 2, 10), "prefill": (1, 200, 1)}
BF16, STOCK_W4A16, LLAMA = "stock vLLM, BF16", "stock vLLM, W4A16", "llama.cpp, Q4_0"
RIVALS = {"bf16": BF16, "w4a16": STOCK_W4A16, "llama.cpp": LLAMA}
# Q4_0 has groups of 32, and llama.cpp always rounds activations, so beside it we ask for the same.
ROUNDED = "w4a16-g32, int8 activations"
SETTINGS = {
    "fp8_int4": [],
    "w4a16": ["--quantization", "ext_ascend"],
    ROUNDED: ["--hf-overrides", json.dumps({"ext_ascend": {"activations": "int8"}})],
}
UNI = f"{ROUNDED}, uni"
SETTINGS[UNI] = [*SETTINGS[ROUNDED], "--distributed-executor-backend", "uni"]
UNI_ENV = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "OMP_NUM_THREADS": str(torch.get_num_threads())}


class Contest(NamedTuple):
    """`targets` are the least ratios under each load. Only a `usual` one runs unasked."""

    model: str
    ours: Sequence[str]
    rival: str
    targets: Sequence[float | None]
    usual: bool = False


CONTESTS = [
    Contest("smollm2-360m", ["fp8_int4", "w4a16"], BF16, (2.4, 1.1, 1), usual=True),
    Contest("smollm2-360m", ["w4a16"], STOCK_W4A16, (1.3, 1, 1)),
    Contest("smollm2-360m", [ROUNDED], LLAMA, (None, None, None)),
    Contest("smollm2-1.7b", ["fp8_int4"], BF16, (2.5, 1.1, 1)),
    Contest("smollm2-1.7b", ["w4a16"], STOCK_W4A16, (1.3, 1, 1)),
    Contest("smollm2-1.7b", [ROUNDED, UNI], LLAMA, (1.1, 1.5, 1.2), usual=True),
    Contest("granite", ["w4a16"], BF16, (1.5, None, None)),
]
Generate = Callable[[list[list[int]], Any], object]


def complete(url: str, prompts: list[list[int]], new_tokens: int) -> None:
    def ask(prompt: list[int]) -> None:
        body: dict[str, Any] = {"prompt": prompt, "max_tokens": new_tokens}
        body |= {"ignore_eos": True, "temperature": 0}
        requests.post(f"{url}/v1/completions", json=body, timeout=1800).raise_for_status()

    with ThreadPoolExecutor(len(prompts)) as clients:
        list(clients.map(ask, prompts))


def step_seconds(url: str) -> dict[str, float]:
    reply = requests.post(f"{url}/collective_rpc", json={"method": "step_seconds"}, timeout=600)
    reply.raise_for_status()
    return json.loads(reply.json()["results"][0])


def server(model: str, side: str, mode: str) -> contextlib.AbstractContextManager[str]:
    if side in (BF16, STOCK_W4A16):
        folder = original(model) if side == BF16 else quantized(model, "w4a16")
        command, env = stock_command(str(folder))
    else:
        flags = ["--int8-embedding"] if side in (ROUNDED, UNI) else []  # Q4_0's has six bits.
        checkpoint = quantized(model, side.split(",")[0], *flags)
        command = [*VLLM_SERVE, checkpoint, *SETTINGS[side]]
        env = PROBE_ENV | (UNI_ENV if side == UNI else {})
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

        def generate(prompts: list[list[int]], wanted: int | str) -> None:
            print(json.dumps([prompts, wanted]), file=worker.stdin, flush=True)
            if not (worker.stdout and worker.stdout.readline()):
                raise RuntimeError(f"llama.cpp stopped; see {log}")

        yield generate


def speeds(sides: Mapping[str, Generate], load: str, rounds: int) -> dict[str, float]:
    """Return each side's tokens a second: the median of its turns, after a short one."""
    clients, length, new_tokens = LOADS[load]
    prompts = torch.randint(100, 40_000, (clients, length)).tolist()
    for generate in sides.values():
        generate([prompt[:16] for prompt in prompts], min(new_tokens, 2))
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


def measure(contest: Contest, loads: Sequence[str], mode: str, rounds: int) -> Iterator[Result]:
    """The sides run together, and take turns."""
    model, ours, rival, targets, _ = contest
    with contextlib.ExitStack() as stack:
        starts = {side: server(model, side, mode) for side in (*ours, rival) if side != LLAMA}
        with ThreadPoolExecutor(len(starts)) as threads:
            urls = dict(zip(starts, threads.map(stack.enter_context, starts.values()), strict=True))
        sides: dict[str, Generate] = {s: functools.partial(complete, u) for s, u in urls.items()}
        if rival == LLAMA:
            sides[LLAMA] = stack.enter_context(llama(model))
        rates = {load: speeds(sides, load, rounds) for load in loads}
        for side in ours:
            work = f"{model} {side}"
            for load, target in zip(LOADS, targets, strict=True):
                if rate := rates.get(load):
                    yield Result(work, load, rival, "tokens/s", rate[side], rate[rival], target)
            if rate := rates.get("1 client"):
                time.sleep(REST_SECONDS)
                step, parts = 1 / rate[side], step_seconds(urls[side])
                for part, seconds in (parts | {"the rest": step - sum(parts.values())}).items():
                    yield Result(work, part, "a whole step", "ms", 1e3 * seconds, 1e3 * step)
            if rival == BF16:
                dense = sum(
                    math.prod(h.shape) for h in Checkpoint(MODELS[model]).headers().values()
                )
                resident = weight_bytes(urls[side]) / 2**20
                yield Result(work, "resident weights", "BF16", "MiB", resident, dense / 2**19)


def results(
    models: Sequence[str] = (),
    rivals: Sequence[str] = (),
    loads: Sequence[str] = tuple(LOADS),
    mode: str = "compiled",
    rounds: int = 3,
) -> Iterator[Result]:
    torch.manual_seed(0)
    FOLDER.mkdir(parents=True, exist_ok=True)
    absent, named = absent_rivals(), [RIVALS[name] for name in rivals or RIVALS]
    for contest in CONTESTS:
        asked = contest.model in (models or MODELS) and contest.rival in named
        if not asked or not (models or rivals or contest.usual):
            continue
        if contest.rival in absent:
            print(f"Left out: {contest.rival}; {absent[contest.rival]}", file=sys.stderr)
        else:
            yield from measure(contest, loads, mode, rounds)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=[])
    parser.add_argument("--rivals", nargs="+", choices=RIVALS, default=[])
    parser.add_argument("--loads", nargs="+", choices=LOADS, default=list(LOADS))
    parser.add_argument("--mode", choices=MODES, default="compiled")
    parser.add_argument("--rounds", type=int, default=3)
    measured = results(**vars(parser.parse_args()))
    print(describe(torch.device("cpu")), table(measured), sep="\n\n")
