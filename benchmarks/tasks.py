"""Every decision method on public tasks, against chance, through one server that also chats.

Each head is fitted with `--question` on ten examples a class. Other options go to the server.
"""

import argparse
import csv
import json
import random
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import requests
import torch

from benchmarks.decisions import INSTRUCTIONS, post, together
from benchmarks.questions import MODEL
from benchmarks.timing import default_device, describe, print_table
from examples.server import COMMAND, serving
from vllm_ext_ascend.head.quality import quality

Pair = tuple[str, str]  # A text and its label.
LEVELS = ("different", "related", "the same")
# Where each task lies in a folder with clones of acmi-lab/counterfactually-augmented-data,
# eladsegal/strategyqa and PhilipMay/stsb-multi-mt, and with BANKING77's two files.
FILES = {
    "sentiment": "counterfactually-augmented-data/sentiment/orig/{}.tsv",
    "entailment": "counterfactually-augmented-data/NLI/original/{}.tsv",
    "strategyqa": "strategyqa/data/strategyqa/{}.json",
    "similarity": "stsb-multi-mt/data/stsb-zh-{}.csv",
    "banking77": "banking77-{}.csv",
}
QUESTIONS = {
    "sentiment": ("choice", "What is the sentiment of this review?"),
    "entailment": ("choice", "How does the hypothesis relate to the premise?"),
    "strategyqa": ("noul", "Is the answer to this question yes?"),
    "similarity": ("score", "How similar are the two sentences in meaning?"),
    "banking77": ("choice", INSTRUCTIONS),
}


class Task(NamedTuple):
    name: str
    classes: Sequence[str]
    train: list[Pair]
    test: list[Pair]


def read(folder: Path, name: str, split: str) -> list[Pair]:
    if name == "strategyqa":
        path = folder / FILES[name].format("dev" if split == "test" else split)
        items = json.loads(path.read_text(encoding="utf-8"))
        return [(item["question"], "yes" if item["answer"] else "no") for item in items]
    path = folder / FILES[name].format(split)
    with path.open(encoding="utf-8", newline="") as file:
        rows = list(csv.reader(file, delimiter="\t" if path.suffix == ".tsv" else ","))
    if name == "similarity":  # Its scores run from 0 to 5, and it has no header.
        return [(f"1. {a}\n2. {b}", LEVELS[min(2, int(float(s) * 0.6))]) for a, b, s in rows]
    if name == "entailment":
        return [(f"Premise: {a}\nHypothesis: {b}", label) for a, b, label in rows[1:]]
    return [(b, a.lower()) if name == "sentiment" else (a, b) for a, b in rows[1:]]


def load(folder: Path, name: str, samples: int, longest: int) -> Task:
    train, test = (
        [pair for pair in read(folder, name, split) if len(pair[0]) <= longest]
        for split in ("train", "test")
    )
    draw, labels = random.Random(0), sorted({label for _, label in train})
    classes = {"strategyqa": ("yes", "no"), "similarity": LEVELS}.get(name, labels)
    some = [pair for c in classes for pair in draw.sample([p for p in train if p[1] == c], 10)]
    return Task(name, classes, some, draw.sample(test, min(samples, len(test))))


def fit(model: str, task: Task, head: Path) -> None:
    with tempfile.NamedTemporaryFile("w", suffix=".json") as file:
        json.dump([{"text": text, "label": label} for text, label in task.train], file)
        file.flush()
        options = ["--fit", file.name, "--question", QUESTIONS[task.name][1], "-o", str(head)]
        subprocess.run([COMMAND, "head", model, *options], check=True)


def measure(url: str, task: Task, method: str, tests: Sequence[Pair]) -> str:
    kind, instructions = QUESTIONS[task.name]
    criteria = {"choice": dict.fromkeys(task.classes), "score": task.classes}.get(kind)
    name = task.name if method == "head" else "question"
    body: dict[str, Any] = {
        "questions": {name: {"type": kind, "instructions": instructions, "criteria": criteria}},
        "method": None if method == "head" else method,
    }

    def ask(pair: Pair) -> list[float]:
        answer = post(f"{url}/v1/systemone", body | {"state": pair[0]})["answers"][name]
        assert answer["method"] == method
        if kind == "noul":
            return [answer["noul"], 1 - answer["noul"]]
        return list(answer["probabilities"].values())

    try:
        probabilities, _ = together(ask, tests)
    except requests.HTTPError as error:
        assert error.response is not None
        return f"refused: {error.response.json()['error']['message']}"
    targets = torch.tensor([task.classes.index(label) for _, label in tests])
    found = quality(torch.tensor(probabilities), targets)
    low, high = found.interval
    notes = [f"{100 * low:.0f} to {100 * high:.0f}"]
    notes += [f"{len(tests)} texts"] if len(tests) < len(task.test) else []
    return f"{found.accuracy:.1%} ({'; '.join(notes)}){'' if found.beats_chance else ', chance'}"


def rows(url: str, tasks: Sequence[Task], arguments: argparse.Namespace) -> Iterator[list[object]]:
    for task in tasks:
        labels = [label for _, label in task.test]
        cells = []
        for method in arguments.methods:
            slow = method != "head" and len(task.classes) > 10
            tests = task.test[: arguments.slow_samples] if slow else task.test
            cells.append(measure(url, task, method, tests))
        chance = max(map(labels.count, task.classes)) / len(labels)
        yield [task.name, len(task.classes), len(labels), f"{chance:.1%}", *cells]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("data", type=Path, help=f"a folder with {', '.join(FILES.values())}")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--tasks", nargs="+", choices=FILES, default=list(FILES))
    methods = ("text", "labels", "head")
    parser.add_argument("--methods", nargs="+", choices=methods, default=methods)
    parser.add_argument("--samples", type=int, default=200, help="test texts of a task")
    parser.add_argument("--slow-samples", type=int, default=40, help="for many options, no head")
    parser.add_argument("--longest", type=int, default=1000, help="the characters of a text")
    parser.add_argument("--heads", type=Path, help="keep the fitted heads here, or reuse them")
    arguments, options = parser.parse_known_args()
    sizes = arguments.samples, arguments.longest
    tasks = [load(arguments.data, name, *sizes) for name in arguments.tasks]
    with tempfile.TemporaryDirectory() as folder:
        heads = {}
        for task in tasks if "head" in arguments.methods else ():
            heads[task.name] = head = (arguments.heads or Path(folder)) / f"{task.name}.safetensors"
            if not head.exists():
                fit(arguments.model, task, head)
        command = [
            str(COMMAND),
            "serve",
            arguments.model,
            "--enforce-eager",
            "--max-model-len",
            "2048",
        ]
        command += ["--hf-overrides", json.dumps({"ext_ascend": {"heads": heads}}, default=str)]
        with serving([*command, *options], Path(folder) / "log") as url:
            print(f"\n{' '.join([arguments.model, *options])}. {describe(default_device())}\n")
            header = ["Task", "Options", "Texts", "Chance", *arguments.methods]
            print_table(header, rows(url, tasks, arguments))
            body = {"messages": [{"role": "user", "content": "Who are you?"}], "max_tokens": 16}
            (reply,) = post(f"{url}/v1/chat/completions", body | {"temperature": 0})["choices"]
            print(f"The same server chats: {reply['message']['content']!r}")


if __name__ == "__main__":
    main()
