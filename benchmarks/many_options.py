"""`text` among 77 and 150 options against another checkout, and chat beside three heads.

The servers take turns. Other options go to them.
"""

import argparse
import contextlib
import json
import random
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import psutil
import torch
from transformers import AutoConfig

from benchmarks.decisions import choose, post
from benchmarks.questions import MODEL
from benchmarks.servers import REST_SECONDS
from benchmarks.timing import default_device, describe, print_table, verdict
from examples.server import COMMAND, serving
from vllm_ext_ascend.head.examples import read_examples
from vllm_ext_ascend.head.file import write_fitted_head
from vllm_ext_ascend.head.wording import TOPICS, Wording

PARTS = ("options", "chat")


def processor_seconds() -> float:
    """Return what the servers have used so far."""
    return sum(sum(child.cpu_times()[:2]) for child in psutil.Process().children(recursive=True))


def timed(clock: Callable[[], float], call: Callable[..., Any], *arguments: Any) -> Any:
    time.sleep(REST_SECONDS)
    start = clock()
    return call(*arguments), clock() - start


def options(
    urls: Sequence[str], texts: Sequence[str], names: Sequence[str], clock: Callable[[], float]
) -> Iterator[list[object]]:
    """The first decision also scores the priors, which the later ones find kept."""
    draw = random.Random(0)
    # The 73 more are the same intents in other words.
    more = [f"{draw.choice(['help', 'question', 'problem', 'issue'])}: {name}" for name in names]
    for offered in (names, [*(name.capitalize() for name in names), *more][:150]):
        turns = [[timed(clock, choose, url, text, offered) for url in urls] for text in texts]
        for which, some in (("First", turns[:1]), ("Later", turns[1:])):
            before, now = (statistics.median(turn[side][1] for turn in some) for side in (0, 1))
            pairs = [[answer["probabilities"] for answer, _ in turn] for turn in some]
            gap = max(abs(old[name] - new[name]) for old, new in pairs for name in offered)
            figures = [f"{before:.1f}", f"{now:.1f}", f"{before / now:.1f}×", f"{gap:.1e}"]
            yield [len(offered), which, *figures, verdict(before / now, 10)]


def chat(urls: Sequence[str], rounds: int, clock: Callable[[], float]) -> list[object]:
    def talk(url: str) -> str:
        messages = [{"role": "user", "content": "Tell me about the sea."}]
        body = {"messages": messages, "max_tokens": 32, "temperature": 0, "ignore_eos": True}
        return post(f"{url}/v1/chat/completions", body)["choices"][0]["message"]["content"]

    turns = [[timed(clock, talk, url) for url in urls] for _ in range(rounds + 1)][1:]
    ratio = statistics.median(without[1] / beside[1] for without, beside in turns)
    same = len({text for turn in turns for text, _ in turn}) == 1
    return [f"{ratio:.3f}×", same, verdict(ratio, 0.97)]


def random_heads(model: str, folder: Path) -> str:
    """Return the overrides for three heads. Only their size matters to chat."""
    config, heads = AutoConfig.from_pretrained(model).get_text_config(), {}
    for count in (2, 3, 77):
        heads[f"of {count}"] = path = folder / f"{count}.safetensors"
        rows = torch.randn(count, config.hidden_size), torch.zeros(count)
        classes = list(map(str, range(count)))
        write_fitted_head(path, *rows, classes, Wording(TOPICS), None, config.vocab_size)
    return json.dumps({"ext_ascend": {"heads": heads}}, default=str)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("test", type=Path, help="BANKING77's test.csv")
    parser.add_argument("before", type=Path, help="a checkout of the release to compare with")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--decisions", type=int, default=3, help="after the first")
    parser.add_argument("--rounds", type=int, default=9, help="of chat")
    parser.add_argument(
        "--processor-time", action="store_true", help="of the servers, for a machine that is busy"
    )
    arguments, flags = parser.parse_known_args()
    clock = processor_seconds if arguments.processor_time else time.perf_counter
    tests = read_examples(arguments.test)
    texts = [test.text for test in random.Random(0).sample(tests, 1 + arguments.decisions)]
    command = [str(COMMAND), "serve", arguments.model, "--enforce-eager", "--max-model-len", "2048"]
    if default_device().type != "cpu":
        command += ["--gpu-memory-utilization", "0.4"]
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as servers:
        work = Path(folder)
        before = ["env", "-C", arguments.before, f"PYTHONPATH={arguments.before.resolve()}"]
        heads = ["--hf-overrides", random_heads(arguments.model, work)]
        urls = [
            servers.enter_context(serving([*before, *command, *flags], work / "before")),
            servers.enter_context(serving([*command, *flags, *heads], work / "now")),
        ]
        print(f"\n{' '.join([arguments.model, *flags])}. {describe(default_device())}\n")
        if "options" in arguments.parts:
            print_table(
                ["Options", "Decision", "Before, s", "Now, s", "Speed", "Largest gap", "Target"],
                options(urls, texts, sorted({test.label for test in tests}), clock),
            )
        if "chat" in arguments.parts:
            header = ["Chat's speed beside three heads", "Same text", "Target"]
            print_table(header, [chat(urls, arguments.rounds, clock)])


if __name__ == "__main__":
    main()
