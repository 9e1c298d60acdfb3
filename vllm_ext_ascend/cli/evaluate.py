"""Try every decision method on labelled examples, and say which to use, if any.

Other options, such as --tensor-parallel-size, go to vLLM.
"""

import argparse
import dataclasses
import json
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from vllm_ext_ascend.cli._arguments import add_columns, add_encoding, question
from vllm_ext_ascend.cli._labelled import add_model, opened
from vllm_ext_ascend.errors import InputError

_HOW = {
    "text": 'Use text ("method": "text")',
    "labels": 'Use labels ("method": "labels")',
    "head": "Use a fitted head (-o FILE keeps it)",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser, parser)
    file = parser.add_argument("file", metavar="FILE", help="a table of texts and labels")
    file.required = False  # If MODEL is left out, it comes in that one's place.
    parser.add_argument(
        "--question",
        metavar="TEXT",
        type=question,
        required=True,
        help="what the labels answer about each text",
    )
    add_columns(parser)
    add_encoding(parser)
    parser.add_argument("--samples", metavar="N", type=int, help="try about this many examples")
    parser.add_argument(
        "-o", "--output", metavar="HEAD", type=Path, help="keep the fitted head in this new file"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(arguments: argparse.Namespace) -> None:
    from vllm_ext_ascend.decisions.fitting.evaluation import evaluate
    from vllm_ext_ascend.decisions.fitting.examples import read_examples, sample
    from vllm_ext_ascend.files.disk import refuse_existing

    if arguments.file is None and arguments.url:
        arguments.model, arguments.file = None, arguments.model
    if arguments.file is None:
        raise InputError("give MODEL and FILE, or FILE and --url")
    if arguments.samples is not None and arguments.samples < 1:
        raise InputError(f"--samples is {arguments.samples}; give 1 or more, such as 200")
    if output := arguments.output:
        refuse_existing(output)
    examples = read_examples(
        Path(arguments.file), arguments.text_column, arguments.label_column, arguments.encoding
    )
    if arguments.samples:
        examples = [examples[place] for place in sample(examples, arguments.samples, 2)]
    with opened(arguments, examples, arguments.question) as model:
        trials, fitted = evaluate(model, examples, arguments.question, needs_head=bool(output))
    result = summary(trials, [example.label for example in examples])
    lines = list(_lines(result))
    if output and fitted:
        fitted.save(output)
        lines += ["", fitted.report(output)]
    about = {"model": model.name, "question": arguments.question, "output": output and str(output)}
    print(json.dumps(about | result, indent=2) if arguments.json else "\n".join(lines))


def summary(trials: Sequence[Any], labels: Sequence[str]) -> dict[str, Any]:
    from vllm_ext_ascend.decisions.fitting.quality import interval

    ((commonest, count),) = Counter(labels).most_common(1)
    chance, methods = count / len(labels), {}
    for trial in trials:
        methods[trial.method] = {"refusal": trial.refusal}
        if trial.quality:
            measured = dataclasses.asdict(trial.quality)
            del measured["chance"]
            methods[trial.method] = measured | {"decisions_per_second": trial.decisions_per_second}
    sound = [trial for trial in trials if trial.quality and trial.quality.beats_chance]
    best = max(sound, key=lambda trial: trial.quality.accuracy, default=None)
    verdict = (
        f"{_HOW[best.method]}: it was right {best.quality.accuracy:.1%} of the time, against "
        f"{chance:.1%} by chance."
        if best
        else f"No method beats chance on these {len(labels)} examples."
    )
    return {
        "examples": len(labels),
        "classes": len(set(labels)),
        "chance": {
            "class": commonest,
            "accuracy": chance,
            "interval": interval(chance, len(labels)),
        },
        "methods": methods,
        "best": best and best.method,
        "verdict": verdict,
    }


def _lines(result: dict[str, Any]) -> Iterator[str]:
    def accuracy(name: str, found: dict[str, Any]) -> str:
        low, high = found["interval"]
        return f"{name:8}{found['accuracy']:>8.1%}  {low:>6.1%} to {high:>6.1%}"

    yield f"{result['examples']} examples of {result['classes']} classes\n"
    yield "Method  Accuracy      95% interval  Calibration error  Decisions a second"
    for name, found in result["methods"].items():
        if "refusal" in found:
            yield f"{name:8}cannot run: {found['refusal']}"
        else:
            speed = found["decisions_per_second"]
            yield f"{accuracy(name, found)}{found['calibration_error']:>19.3f}{speed:>20.2f}"
    yield f"{accuracy('chance', result['chance'])}  (always {result['chance']['class'][:40]!r})"
    yield f"\n{result['verdict']}"
