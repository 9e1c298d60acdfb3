"""Decisions on BANKING77 through real servers. Other options go to vLLM."""

import argparse
import contextlib
import json
import random
import subprocess
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import requests
import torch
import transformers

from benchmarks.questions import MODEL
from benchmarks.servers import REST_SECONDS
from benchmarks.timing import default_device, describe, print_table
from examples.server import COMMAND, serving
from vllm_ext_ascend.decisions.fitting import classifier
from vllm_ext_ascend.decisions.fitting.examples import Example, read_examples
from vllm_ext_ascend.decisions.fitting.quality import quality
from vllm_ext_ascend.decisions.fitting.selection import name_examples

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
PARTS = ("text", "fitted", "encoder", "speed", "sharing")
INSTRUCTIONS = "What is the customer asking about?"
Row = list[str]


def row(name: str, value: float, form: str, least: float = 0, most: float = 0) -> Row:
    bound = f"at least {least:{form}}" if least else f"at most {most:{form}}"
    met = value >= least if least else value <= most
    return [name, f"{value:{form}}", f"{bound}, {'met' if met else 'MISSED'}"]


def post(url: str, body: dict[str, Any]) -> Any:
    reply = requests.post(url, json=body, timeout=3600)
    reply.raise_for_status()
    return reply.json()


def choose(url: str, text: str, names: Sequence[str]) -> Any:
    question = {"type": "choice", "instructions": INSTRUCTIONS, "criteria": dict.fromkeys(names)}
    return post(f"{url}/v1/systemone", {"state": text, "questions": {"q": question}})["answers"][
        "q"
    ]


def together(ask: Callable[[Any], Any], items: Sequence[Any]) -> tuple[list[Any], float]:
    """Return the answers to 16 clients, and how many came a second."""
    time.sleep(REST_SECONDS)
    start = time.perf_counter()
    with ThreadPoolExecutor(16) as threads:
        answers = list(threads.map(ask, items))
    return answers, len(items) / (time.perf_counter() - start)


def by_text(url: str, tests: Sequence[Example], names: Sequence[str]) -> Iterator[Row]:
    draw = random.Random(0)
    cases = [(t, [t.label, *draw.sample([n for n in names if n != t.label], 3)]) for t in tests]
    cases = [(test, draw.sample(options, 4)) for test, options in cases]
    answers, _ = together(lambda c: choose(url, c[0].text, c[1])["choice"], cases)
    right = sum(answer == test.label for answer, test in zip(answers, tests, strict=True))
    yield row(f"4 options by text, {len(tests)} messages", right / len(tests), ".1%", least=0.8)
    again, _ = together(lambda c: choose(url, c[0].text, c[1][::-1])["choice"], cases[::3])
    changed = sum(a != b for a, b in zip(answers[::3], again, strict=True))
    yield row(f"Answers changed by reversing the options, of {len(again)}", changed, "d")


def judged(
    name: str, probabilities: torch.Tensor, targets: torch.Tensor, ours: bool
) -> Iterator[Row]:
    found, name = quality(probabilities, targets), f"{name}, {len(targets)} messages"
    for each in (
        row(f"{name}: accuracy", found.accuracy, ".1%", least=0.72),
        row(f"{name}: calibration error", found.calibration_error, ".3f", most=0.05),
    ):
        yield each if ours else [*each[:2], ""]


def by_fitted_head(url: str, tests: Sequence[Example], names: list[str]) -> Iterator[Row]:
    answers, _ = together(lambda test: choose(url, test.text, names)["probabilities"], tests)
    probabilities = torch.tensor([list(answer.values()) for answer in answers])
    targets = torch.tensor([names.index(test.label) for test in tests])
    yield from judged("Fitted head", probabilities, targets, ours=True)


@torch.no_grad()
def by_encoder(
    examples: Sequence[Example], tests: Sequence[Example], names: list[str]
) -> Iterator[Row]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(ENCODER)
    model = transformers.AutoModel.from_pretrained(ENCODER)

    def embed(items: Sequence[Example]) -> tuple[torch.Tensor, torch.Tensor]:
        means = [model(**tokenizer(i.text, return_tensors="pt"))[0][0].mean(0) for i in items]
        targets = torch.tensor([names.index(item.label) for item in items])
        return torch.nn.functional.normalize(torch.stack(means)), targets

    named, _ = embed(name_examples(examples))
    fitted, (features, targets) = classifier.fit(*embed(examples), named), embed(tests)
    probabilities = (features @ fitted.weight.T + fitted.bias).softmax(1)
    yield from judged("all-MiniLM-L6-v2, same classifier", probabilities, targets, ours=False)


def speed(full: str, fitted: str, tests: Sequence[Example], names: list[str]) -> Iterator[Row]:
    def rate(url: str, items: Sequence[Example]) -> float:
        bodies = [{"question": item.text, "options": names, "method": "labels"} for item in items]
        return together(lambda body: post(f"{url}/v1/choice", body), bodies)[1]

    ours, listed = rate(fitted, tests), rate(full, tests[::24])
    name = f"Decisions a second, fitted ({ours:.2f}) over listed ({listed:.2f})"
    yield row(name, ours / listed, ".1f", least=15)


def sharing(url: str, model: str, tests: Sequence[Example], names: list[str]) -> Iterator[Row]:
    """Where the state ends in a cache block matters, so try two lengths, 64 tokens apart."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    messages = "\n".join(test.text for test in tests)

    def question(number: int) -> dict[str, Any]:
        topics = [name.replace("_", " ") for name in names[3 * number : 3 * number + 4]]
        kind, instructions, criteria = [
            ("noul", f"Does anyone ask about {topics[0]}?", None),
            ("choice", f"What is message {number} about?", dict.fromkeys(topics)),
            ("score", f"How urgent is message {number}?", ["low", "medium", "high"]),
        ][number % 3]
        return {"type": kind, "instructions": instructions, "criteria": criteria}

    def seconds(length: int, numbers: Sequence[int]) -> float:
        state = tokenizer.decode(tokenizer.encode(f"{uuid.uuid4()}\n{messages}")[:length])
        start = time.perf_counter()
        post(
            f"{url}/v1/systemone", {"state": state, "questions": {n: question(n) for n in numbers}}
        )
        return time.perf_counter() - start

    seconds(1, range(20))  # The priors, which both sides then have.
    for length in (1000, 1064):
        # One cold request of each kind stands for all of that kind.
        cold = sum(seconds(length, [kind]) * len(range(kind, 20, 3)) for kind in range(3))
        shared = seconds(length, range(20))
        name = f"20 questions on {length} tokens ({shared:.1f} s) over 20 cold ones ({cold:.0f} s)"
        yield row(name, shared / cold, ".2f", most=0.2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("train", type=Path, help="BANKING77's train.csv")
    parser.add_argument("test", type=Path, help="its test.csv")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--text-samples", type=int, default=300)
    parser.add_argument("--fitted-samples", type=int, default=1000)
    parser.add_argument("--speed-samples", type=int, default=192)
    parser.add_argument("--head", type=Path, help="keep the fitted head here, or reuse it")
    arguments, options = parser.parse_known_args()
    model, parts, draw = arguments.model, set(arguments.parts), random.Random(0)
    train, tests = read_examples(arguments.train), read_examples(arguments.test)
    names = sorted({example.label for example in train})
    examples = [e for name in names for e in draw.sample([e for e in train if e.label == name], 10)]
    draw.shuffle(tests)
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as servers:
        work = Path(folder)

        def serve(name: str, *more: str) -> str:
            command: list[str | Path] = [COMMAND, "serve", model, "--enforce-eager"]
            command += ["--max-model-len", "2048"]
            if default_device().type != "cpu":
                command += ["--gpu-memory-utilization", "0.4"]
            return servers.enter_context(serving([*command, *more, *options], work / name))

        full = serve("full") if parts & {"text", "speed", "sharing"} else ""
        if parts & {"fitted", "speed"}:
            head, file = arguments.head or work / "head.safetensors", work / "examples.json"
            if not head.exists():
                file.write_text(json.dumps([vars(example) for example in examples]))
                fit = [COMMAND, "head", model, "--fit", file, "-o", head, *options]
                subprocess.run(fit, check=True)
            overrides = json.dumps({"ext_ascend": {"head": str(head)}})
            fitted = serve("fitted", "--hf-overrides", overrides)
        held = tests[: arguments.fitted_samples]
        runs = {
            "text": lambda: by_text(full, tests[: arguments.text_samples], names),
            "fitted": lambda: by_fitted_head(fitted, held, names),
            "encoder": lambda: by_encoder(examples, held, names),
            "speed": lambda: speed(full, fitted, tests[-arguments.speed_samples :], names),
            "sharing": lambda: sharing(full, model, tests[:200], names),
        }
        print(f"\nBANKING77 on {' '.join([model, *options])}. {describe(default_device())}\n")
        rows = (each for part in PARTS if part in parts for each in runs[part]())
        print_table(["Measure", "Result", "Target"], rows)


if __name__ == "__main__":
    main()
