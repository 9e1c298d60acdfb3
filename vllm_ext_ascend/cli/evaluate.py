"""Try every decision method on labelled examples, and say which to use, if any."""

import argparse
import contextlib
import dataclasses
import json
import os
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from importlib import util
from pathlib import Path
from typing import Any

from vllm_ext_ascend import settings
from vllm_ext_ascend.cli._arguments import Commands, add_columns, add_encoding, question
from vllm_ext_ascend.cli._held_as import held_as
from vllm_ext_ascend.errors import InputError, first_line
from vllm_ext_ascend.plugin import versions

_HOW = {
    "text": "Use text, the default method",
    "labels": 'Use labels ("method": "labels")',
    "head": "Use a fitted head (`vllm-ext-ascend head --fit` with this --question)",
}
# Room for a chat's system message, and for the marks and labels around each option.
_CHAT_TOKENS, _OPTION_TOKENS = 1024, 16


def add_to(commands: Commands) -> None:
    parser = commands.add_parser(
        "evaluate",
        help=__doc__,
        description=f"{__doc__} Other options, such as --tensor-parallel-size, go to vLLM.",
        allow_abbrev=False,
    )
    parser.add_argument("model", metavar="MODEL", help="a folder or a Hugging Face hub name")
    parser.add_argument("file", metavar="FILE", type=Path, help="a table of texts and labels")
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
    parser.add_argument("--chat-template", metavar="FILE", help="as for `vllm serve`")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.set_defaults(run=run, vllm_options=[])


def run(arguments: argparse.Namespace) -> None:
    from vllm_ext_ascend.head.examples import read_examples, sample

    if arguments.samples is not None and arguments.samples < 1:
        raise InputError(f"--samples is {arguments.samples}; give 1 or more, such as 200")
    if util.find_spec("vllm") is None:
        raise InputError("vLLM is not installed; install this package's cuda or npu extra")
    versions.require_supported("`vllm-ext-ascend evaluate`")
    examples = read_examples(
        arguments.file, arguments.text_column, arguments.label_column, arguments.encoding
    )
    if arguments.samples:
        examples = [examples[place] for place in sample(examples, arguments.samples, 2)]
    with _output_as_errors():
        trials = _try_methods(arguments, examples)
    result = summary(trials, [example.label for example in examples])
    if arguments.json:
        print(
            json.dumps(
                {"model": arguments.model, "question": arguments.question, **result}, indent=2
            )
        )
    else:
        print(*_lines(result), sep="\n")


@contextlib.contextmanager
def _output_as_errors() -> Iterator[None]:
    """vLLM and its workers log to the standard output, which is for the report."""
    sys.stdout.flush()
    output = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(output, 1)
        os.close(output)


def _try_methods(arguments: argparse.Namespace, examples: Sequence[Any]) -> list[Any]:
    from vllm_ext_ascend.cli._detect import detect

    os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
    os.environ.pop(settings.HEAD_VARIABLE, None)
    from vllm import LLM, EngineArgs
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    from vllm_ext_ascend.decisions.evaluation import evaluate

    parser = EngineArgs.add_cli_args(FlexibleArgumentParser(prog="vllm-ext-ascend evaluate"))
    given, usual = parser.parse_args(arguments.vllm_options), parser.parse_args([])
    options = {key: value for key, value in vars(given).items() if value != getattr(usual, key)}
    found = detect(
        arguments.model,
        given.revision,
        load_format=given.load_format,
        config_format=given.config_format,
    )
    options = _defaults(found, arguments.question, examples) | options
    overrides = options.get("hf_overrides", {})
    # Every method needs the full head, and an empty "heads" lets the engine give hidden states.
    asked = {**held_as(overrides, found.config), "heads": {}}
    options |= {"hf_overrides": overrides | {settings.KEY: asked}, "max_logprobs": -1}
    try:
        template = versions.load_chat_template(arguments.chat_template)
        llm = LLM(arguments.model, **options)
    except (ValueError, RuntimeError) as error:
        raise InputError(f"vLLM cannot start {arguments.model}: {first_line(error)}") from error
    try:
        return evaluate(llm, examples, arguments.question, template)
    finally:
        # After its default of five seconds vLLM kills the engine, and warns below the report.
        llm.llm_engine.engine_core.shutdown(timeout=60)


def _defaults(found: Any, question: str, examples: Sequence[Any]) -> dict[str, Any]:
    """Return options for an engine that starts quickly, and is no larger than the task needs."""
    from vllm.platforms import current_platform

    options: dict[str, Any] = {"enforce_eager": True, "quantization": found.quantization}
    config = found.config.get("text_config") or found.config
    if context := config.get("max_position_embeddings"):
        # No token is shorter than a byte.
        labels = sum(len(name.encode()) + _OPTION_TOKENS for name in {e.label for e in examples})
        texts = max(len(example.text.encode()) for example in examples) + len(question.encode())
        options["max_model_len"] = min(context, _CHAT_TOKENS + labels + texts)
    if current_platform.is_cpu():  # It would take most of the machine's memory.
        options["kv_cache_memory_bytes"] = 2**32
    return options


def summary(trials: Sequence[Any], labels: Sequence[str]) -> dict[str, Any]:
    from vllm_ext_ascend.head.quality import interval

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
