"""Every decision method on public tasks, through one server. Other options go to the server.

Each draw fits a head to ten texts of each class of a pool, and tests every method on the rest.
The server gives each hidden state once, and serves the first draw's head from its folder.
"""

import argparse
import csv
import functools
import json
import random
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import requests
import torch

from benchmarks.decisions import INSTRUCTIONS, post, together
from benchmarks.questions import MODEL
from benchmarks.timing import default_device, describe, print_table
from examples.server import COMMAND, serving
from vllm_ext_ascend.decisions.fitting.examples import Example
from vllm_ext_ascend.decisions.fitting.model import in_batches
from vllm_ext_ascend.decisions.fitting.remote import RemoteModel
from vllm_ext_ascend.decisions.fitting.selection import Fitted, fit_head
from vllm_ext_ascend.decisions.fitting.wire import Prompt
from vllm_ext_ascend.decisions.questions import for_classes

# Each task's question, and its file in a folder with BANKING77's train.csv and with clones of
# AcademiaSinicaNLPLab/sentiment_dataset, cardiffnlp/tweeteval, justmarkham/pycon-2016-tutorial
# and acmi-lab/counterfactually-augmented-data.
TASKS = {
    "sst2": ("What is the sentiment of this review?", "sentiment_dataset/data/stsa.binary.train"),
    "spam": ("Is this message spam?", "pycon-2016-tutorial/data/sms.tsv"),
    "emotion": ("Which emotion does this tweet express?", "tweeteval/datasets/emotion"),
    "entailment": (
        "How does the hypothesis relate to the premise?",
        "counterfactually-augmented-data/NLI/original/train.tsv",
    ),
    "offensive": ("Is this tweet offensive?", "tweeteval/datasets/offensive"),
    "subjectivity": (
        "Is this sentence subjective or objective?",
        "sentiment_dataset/data/subj.all",
    ),
    "transfer": ("Is this message about a transfer?", "banking77-train.csv"),
    "banking77": (INSTRUCTIONS, "banking77-train.csv"),
}
NUMBERED = {
    "sst2": ("negative", "positive"),
    "emotion": ("anger", "joy", "optimism", "sadness"),
    "offensive": ("no", "yes"),
    "subjectivity": ("subjective", "objective"),
}
SHOTS, LONGEST = 10, 160


def read(folder: Path, name: str) -> list[tuple[str, str]]:
    path = folder / TASKS[name][1]
    if path.is_dir():
        texts, labels = ((path / f"train_{n}.txt").read_text("utf-8") for n in ("text", "labels"))
        pairs = zip(texts.split("\n"), labels.split(), strict=False)
        return [(text.strip(), NUMBERED[name][int(label)]) for text, label in pairs]
    if name in NUMBERED:
        lines = filter(None, path.read_text("latin-1").split("\n"))
        return [(line[2:].strip(), NUMBERED[name][int(line[0])]) for line in lines]
    if name == "spam":
        cells = (line.partition("\t") for line in path.read_text("utf-8").split("\n") if line)
        return [(text, "yes" if label == "spam" else "no") for label, _, text in cells]
    with path.open(encoding="utf-8", newline="") as file:
        _, *rows = csv.reader(file, delimiter="\t" if path.suffix == ".tsv" else ",")
    if name == "entailment":
        return [(f"Premise: {a}\nHypothesis: {b}", label) for a, b, label in rows]
    return [(a, ("no", "yes")["transfer" in b] if name == "transfer" else b) for a, b in rows]


def pool(folder: Path, name: str, size: int) -> list[Example]:
    pairs = sorted({pair for pair in read(folder, name) if len(pair[0]) <= LONGEST})
    draw, classes = random.Random(0), sorted({label for _, label in pairs})
    groups = ([pair for pair in pairs if pair[1] == label] for label in classes)
    return [Example(*p, name) for g in groups for p in draw.sample(g, size // len(classes))]


class Remembering(RemoteModel):
    @functools.cached_property
    def known(self) -> dict[tuple[str, str], torch.Tensor]:
        return {}

    def states(self, prompt: Prompt, examples: Sequence[Example]) -> torch.Tensor:
        if new := [each for each in examples if (prompt.prompt, each.text) not in self.known]:
            keys = [(prompt.prompt, each.text) for each in new]
            self.known.update(zip(keys, super().states(prompt, new), strict=True))
        return torch.stack([self.known[prompt.prompt, each.text] for each in examples])


def served(url: str, file: Path, fitted: Fitted, tests: Sequence[Example]) -> list[str]:
    fitted.save(file)
    while file.stem not in [h["name"] for h in requests.get(f"{url}/v1/heads").json()["data"]]:
        time.sleep(0.2)

    def ask(test: Example) -> str:
        body = {"state": test.text, "questions": {file.stem: {"type": "choice"}}}
        return post(f"{url}/v1/systemone", body)["answers"][file.stem]["choice"]

    return together(ask, tests)[0]


def measure(
    url: str, folder: Path, name: str, examples: list[Example], arguments: argparse.Namespace
) -> list[object]:
    model, text = Remembering(url, None, None), TASKS[name][0]
    question, classes = for_classes(text, sorted({example.label for example in examples}))
    answers, shares = {}, torch.zeros(len(arguments.methods) + 1)
    for method in arguments.methods:
        found, _ = in_batches(method, functools.partial(model.answers, question, method), examples)
        answers[method] = {e: classes[i] for e, i in zip(examples, found.argmax(1), strict=True)}
    for seed in range(arguments.draws):
        draw = random.Random(seed)
        some = {
            e for c in classes for e in draw.sample([e for e in examples if e.label == c], SHOTS)
        }
        tests = [example for example in examples if example not in some]
        fitted = fit_head(model, [example for example in examples if example in some], text)
        if seed:
            states = model.states(Prompt(**vars(fitted.wording)), tests)
            scores = states @ fitted.classifier.weight.T + fitted.classifier.bias
            chosen = [fitted.classes[place] for place in scores.argmax(1)]
        else:
            chosen = served(url, folder / f"{name}.safetensors", fitted, tests)
        answers["head"] = dict(zip(tests, chosen, strict=True))
        right = [sum(each[test] == test.label for test in tests) for each in answers.values()]
        shares += torch.tensor(right) / len(tests) / arguments.draws
    return [name, len(classes), len(tests), *(f"{share:.1%}" for share in shares)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("data", type=Path, help="a folder with the tasks' files")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS)[:-1])
    methods = ("text", "labels")
    parser.add_argument("--methods", nargs="*", choices=methods, default=methods)
    parser.add_argument("--pool", type=int, default=100, help="texts of a task")
    parser.add_argument("--draws", type=int, default=10)
    arguments, options = parser.parse_known_args()
    pools = {name: pool(arguments.data, name, arguments.pool) for name in arguments.tasks}
    with tempfile.TemporaryDirectory() as folder:
        settings = json.dumps({"ext_ascend": {"heads": folder, "allow_fitting": True}})
        command = [str(COMMAND), "serve", arguments.model, "--hf-overrides", settings]
        command += ["--enforce-eager", "--max-model-len", "2048", *options]
        with serving(command, Path(folder) / "log") as url:
            print(f"\n{' '.join([arguments.model, *options])}. {describe(default_device())}\n")
            rows = (measure(url, Path(folder), *each, arguments) for each in pools.items())
            print_table(["Task", "Options", "Test texts", *arguments.methods, "head"], rows)


if __name__ == "__main__":
    main()
