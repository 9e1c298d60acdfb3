"""Write a compressed checkpoint that vLLM serves with no flag."""

import argparse

from vllm_ext_ascend.cli._arguments import Commands, add_model_and_output
from vllm_ext_ascend.constants import METHOD
from vllm_ext_ascend.quantizer.recipe import SCHEMES, Recipe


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
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    Recipe(arguments.scheme, arguments.group_size)  # Before the slow imports.
    from vllm_ext_ascend.quantizer.convert import quantize

    report = quantize(
        arguments.model,
        arguments.output,
        arguments.keep,
        arguments.revision,
        scheme=arguments.scheme,
        group_size=arguments.group_size,
    )
    before, after = report.bytes_before / 2**20, report.bytes_after / 2**20
    print(f"Wrote {arguments.output}: {after:.1f} MiB, {after / before:.3f} of {before:.1f} MiB")
    print(*report.lines(), sep="\n")
