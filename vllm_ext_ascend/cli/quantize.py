"""Write a compressed checkpoint that vLLM serves with no flag."""

import argparse
import shlex

from vllm_ext_ascend.cli._arguments import Commands, add_corpus, add_model_and_output
from vllm_ext_ascend.constants import METHOD
from vllm_ext_ascend.corpora.corpus import Corpus
from vllm_ext_ascend.errors import InputError
from vllm_ext_ascend.quantizer.recipe import SCHEMES, Calibration, Recipe, token_count


def add_to(commands: Commands) -> None:
    parser = commands.add_parser("quantize", help=__doc__, description=__doc__)
    add_model_and_output(parser, "DIR")
    parser.add_argument(
        "--scheme",
        type=str.lower,
        choices=SCHEMES,
        default=METHOD,
        help=f"all but {METHOD}, the default, are written as compressed-tensors, experts included",
    )
    parser.add_argument(
        "--group-size",
        metavar="N",
        type=int,
        help="columns that share a scale; by default the largest of 128, 64 and 32 that fits a "
        "layer in w4a16, and a whole row in int8",
    )
    parser.add_argument(
        "--keep",
        metavar="PATTERN",
        action="append",
        default=[],
        help="leave the modules whose name holds this text as they are, and those that vLLM fuses "
        "with them; * and ? work; repeatable",
    )
    add_corpus(parser, "--calibrate", "text like the model's work, to round for (GPTQ)")
    parser.add_argument(
        "--calibration-tokens",
        metavar="N",
        type=token_count,
        help=f"how much of the corpus to calibrate on; by default {Calibration.tokens}",
    )
    parser.add_argument(
        "--device", help="where to calibrate: cpu, cuda or npu; by default the accelerator, if any"
    )
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    Recipe(arguments.scheme, arguments.group_size)  # Before the slow imports.
    calibration = _calibration(arguments)
    from vllm_ext_ascend.quantizer.convert import quantize

    report = quantize(
        arguments.model,
        arguments.output,
        arguments.keep,
        arguments.revision,
        scheme=arguments.scheme,
        group_size=arguments.group_size,
        calibration=calibration,
    )
    before, after = report.bytes_before / 2**20, report.bytes_after / 2**20
    print(f"Wrote {arguments.output}: {after:.1f} MiB, {after / before:.3f} of {before:.1f} MiB")
    print(*report.lines(), sep="\n")
    if calibration is None and not arguments.scheme.startswith("w8"):
        print(
            "Uncalibrated int4 can change a model's answers, a small model's above all. "
            "--calibrate CORPUS lessens that."
        )
    command = ["vllm-ext-ascend", "compare", arguments.model, str(arguments.output), "CORPUS"]
    command += ["--revision", arguments.revision] if arguments.revision else []
    print(f"Before you ship it, compare it on text of your own:\n  {shlex.join(command)}")


def _calibration(arguments: argparse.Namespace) -> Calibration | None:
    if arguments.calibrate:
        corpus = Corpus(arguments.calibrate, arguments.column, arguments.encoding)
        tokens = arguments.calibration_tokens or Calibration.tokens
        return Calibration(corpus, tokens, arguments.device)
    for option in ("column", "encoding", "calibration_tokens", "device"):
        if getattr(arguments, option):
            raise InputError(f"--{option.replace('_', '-')} needs --calibrate CORPUS; add it")
    return None
