"""/v1/choice against stock vLLM's `logprob_token_ids`, through real servers that take turns."""

import argparse
import contextlib
import itertools
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import requests
import torch
import transformers

from benchmarks.questions import MODEL, Question, load_questions
from benchmarks.servers import REST_SECONDS, server_options, stock_command
from benchmarks.timing import default_device, describe, print_table, verdict
from examples.probe import PROBE_ENV, weight_bytes
from examples.server import COMMAND, serving
from vllm_ext_ascend.chat import Chat
from vllm_ext_ascend.decisions.prompt import ChatPrompt, user_text
from vllm_ext_ascend.quantizer.convert import quantize

Ask = Callable[[Question], list[float]]
STOCK, COMPACT, BOTH = "stock", "compact head", "compact head + fp8_int4"
# Least throughput against stock, by model and number of clients.
TARGETS = {"smollm2": {1: 1.05, 32: 1.05}, "wide": {1: 2.0}}


def ask_ours(url: str) -> Ask:
    def ask(question: Question) -> list[float]:
        body = {"question": question.text, "options": question.options}
        reply = requests.post(f"{url}/v1/choice", json=body, timeout=1800)
        reply.raise_for_status()
        return [option["probability"] for option in reply.json()["options"]]

    return ask


def ask_stock(url: str, model: str) -> Ask:
    """Send the very tokens that /v1/choice builds."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    prompt = ChatPrompt(Chat.of_template(tokenizer))
    ids = tokenizer.convert_tokens_to_ids(list("ABCD"))

    def ask(question: Question) -> list[float]:
        body = {
            "prompt": prompt.encode(user_text(question.text, question.options, "ABCD")),
            "max_tokens": 1,
            "temperature": 0,
            "logprobs": len(ids),
            "logprob_token_ids": ids,
            "return_tokens_as_token_ids": True,
        }
        reply = requests.post(f"{url}/v1/completions", json=body, timeout=1800)
        reply.raise_for_status()
        (scores,) = reply.json()["choices"][0]["logprobs"]["top_logprobs"]
        return torch.tensor([scores[f"token_id:{token}"] for token in ids]).softmax(0).tolist()

    return ask


def save_wide_model(folder: Path) -> str:
    """Save one random layer under the published head's 248,320 by 2560."""
    config = transformers.LlamaConfig(
        vocab_size=248_320,
        hidden_size=2560,
        intermediate_size=2560,
        num_hidden_layers=1,
        num_attention_heads=20,
        num_key_value_heads=2,
    )
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config, dtype="bfloat16").save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(MODEL).save_pretrained(folder)
    return str(folder)


def turn(ask: Ask, questions: Sequence[Question], clients: int) -> tuple[float, float, np.ndarray]:
    """Return requests a second, the median latency, and the probabilities."""

    def timed(question: Question) -> tuple[list[float], float]:
        start = time.perf_counter()
        return ask(question), time.perf_counter() - start

    time.sleep(REST_SECONDS)
    start = time.perf_counter()
    with ThreadPoolExecutor(clients) as threads:
        answers, latencies = zip(*threads.map(timed, questions), strict=True)
    rate = len(questions) / (time.perf_counter() - start)
    return rate, statistics.median(latencies), np.array(answers)


def compare(asks: dict[str, Ask], sizes: dict[str, int], name: str, rounds: int) -> None:
    questions = load_questions()[:96:3]
    answers: dict[tuple[str, int], np.ndarray] = {}

    def rows(clients: int) -> Iterator[list[object]]:
        # Alone, each round asks other questions; together, each round asks them all.
        parts = [questions[4 * i : 4 * i + 4] if clients == 1 else questions for i in range(rounds)]
        turns = [{side: turn(ask, part, clients) for side, ask in asks.items()} for part in parts]
        for side in asks:
            answers[side, clients] = np.concatenate([results[side][2] for results in turns])
            rate, latency = np.median([results[side][:2] for results in turns], axis=0)
            speed = statistics.median(results[side][0] / results[STOCK][0] for results in turns)
            target = TARGETS[name].get(clients) if side != STOCK else None
            result = [f"{speed:.2f}×", verdict(speed, target) if target else ""]
            yield [clients, side, f"{1e3 * latency:.0f}", f"{rate:.2f}", *result]

    for ask in asks.values():
        turn(ask, questions[:1], 1)
        turn(ask, questions[:4], 4)
    print_table(
        ["Clients", "Server", "Median latency, ms", "Requests/s", "Against stock", "Target"],
        itertools.chain(rows(1), rows(32)),
    )
    summary = []
    for side, size in sizes.items():
        alone = answers[side, 1]
        gaps = (alone - answers[side, 32][: len(alone)], alone - answers[STOCK, 1])
        memory = (size, sizes[STOCK] - size)
        summary.append(
            [side, *(round(n / 2**20) for n in memory), *(f"{abs(g).max():.4f}" for g in gaps)]
        )
    print_table(
        ["Server", "Weights, MiB", "Freed", "Largest gap, alone to batched", "To stock"], summary
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=TARGETS)
    parser.add_argument("--rounds", type=int, choices=range(1, 9), default=3)
    parser.add_argument("--dtype", choices=("bfloat16", "float32"), default="bfloat16")
    parser.add_argument("--head-only", action="store_true", help="leave out the quantized server")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as servers:
        work = Path(folder)
        model = save_wide_model(work / "wide") if arguments.model == "wide" else MODEL
        commands: dict[str, tuple[list[str | Path], dict[str, str]]] = {
            STOCK: stock_command(model),
            COMPACT: ([COMMAND, "serve", model, "--choice"], PROBE_ENV),
        }
        if not arguments.head_only:
            quantize(model, work / "quantized")
            commands[BOTH] = ([COMMAND, "serve", work / "quantized", "--choice"], PROBE_ENV)
        options = [*server_options(), "--dtype", arguments.dtype]
        urls = {
            side: servers.enter_context(serving([*command, *options], work / side, env))
            for side, (command, env) in commands.items()
        }
        asks = {side: ask_ours(url) for side, url in urls.items()}
        asks[STOCK] = ask_stock(urls[STOCK], model)
        print(
            f"\nDecisions on {arguments.model}, {arguments.dtype}. {describe(default_device())}\n"
        )
        sizes = {side: weight_bytes(url) for side, url in urls.items()}
        compare(asks, sizes, arguments.model, arguments.rounds)


if __name__ == "__main__":
    main()
