"""Write an fp8_int4 checkpoint that vLLM serves with no flag."""

import argparse
import statistics

from vllm_ext_ascend.cli._arguments import Commands, add_model_and_output


def add_to(commands: Commands) -> None:
    parser = commands.add_parser("quantize", help=__doc__, description=__doc__)
    add_model_and_output(parser, "DIR")
    parser.add_argument(
        "--keep",
        metavar="PATTERN",
        action="append",
        default=[],
        help="leave the modules whose name holds this text as they are; * and ? work; repeatable",
    )
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    from vllm_ext_ascend.quantizer.convert import quantize

    report = quantize(arguments.model, arguments.output, arguments.keep, arguments.revision)
    before, after = report.bytes_before / 2**20, report.bytes_after / 2**20
    print(f"Wrote {arguments.output}: {after:.1f} MiB, {after / before:.3f} of {before:.1f} MiB")
    for kind, errors in report.errors.items():
        worst = max(errors, key=errors.__getitem__)
        print(
            f"{len(errors):5} × {kind.value}: mean relative error "
            f"{statistics.mean(errors.values()):.4f}, worst {errors[worst]:.4f} ({worst})"
        )
