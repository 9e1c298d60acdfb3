"""Write a compressed checkpoint that vLLM serves with no flag."""

import argparse
import shlex
from collections.abc import Iterator

from vllm_ext_ascend.cli._arguments import add_corpus, add_model_and_output
from vllm_ext_ascend.constants import METHOD
from vllm_ext_ascend.corpora.corpus import Corpus
from vllm_ext_ascend.errors import InputError
from vllm_ext_ascend.files import hub
from vllm_ext_ascend.files.disk import read_json
from vllm_ext_ascend.models.wemm import is_wemm
from vllm_ext_ascend.planning.chips import CHIPS, chip_name
from vllm_ext_ascend.quantizer.recipe import (
    CORPUS_TOKENS,
    OWN_TOKENS,
    SCHEMES,
    SMOOTHING_TOKENS,
    Calibration,
    Recipe,
    byte_count,
    token_count,
)

_DEFAULT = "w8a16"
_FOR_CALIBRATION = ("calibration_tokens", "device")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_and_output(parser, "DIR", required=False)
    parser.add_argument(
        "--scheme",
        type=str.lower,
        choices=SCHEMES,
        help=f"the bits of weights and of inputs; by default {_DEFAULT}, which is nearly lossless, "
        f"and {METHOD} for WeMM",
    )
    parser.add_argument(
        "--max-size",
        metavar="SIZE",
        type=byte_count,
        help="such as 120MiB or 4.5GB: give each layer the bits that it needs most, within this "
        "size of weights; --scheme is then the fewest that a layer may get",
    )
    parser.add_argument(
        "--chip", type=chip_name, choices=CHIPS, help="keep to the schemes that are fast on it"
    )
    parser.add_argument(
        "--dry-run",
        action="store_true",
        help="print the plan, its size and its kernels, and write nothing",
    )
    parser.add_argument(
        "--group-size",
        metavar="N",
        type=int,
        help="columns that share a scale; by default the largest of 128, 64 and 32 that fits a "
        "layer in w4a16, and a whole row in int8",
    )
    parser.add_argument(
        "--int8-embedding",
        action="store_true",
        help="also round the embedding, and an output layer that is tied to it; needs this plugin",
    )
    parser.add_argument(
        "--keep",
        metavar="PATTERN",
        action="append",
        default=[],
        help="leave the modules whose name holds this text as they are, and those that vLLM fuses "
        "with them; * and ? work; repeatable",
    )
    add_corpus(
        parser,
        "--calibrate",
        f"round for the model's real inputs, as is the default for all but {_DEFAULT}. With no "
        "CORPUS the model writes its own text. Or give text like its work",
        nargs="*",
    )
    parser.add_argument(
        "--no-calibrate", action="store_true", help="round plainly, which is faster and loses more"
    )
    parser.add_argument(
        "--calibration-tokens",
        metavar="N",
        type=token_count,
        help=f"how much text to calibrate on; by default {OWN_TOKENS} of the model's own, "
        f"{CORPUS_TOKENS} of a corpus, and {SMOOTHING_TOKENS} for w8a8",
    )
    parser.add_argument(
        "--device", help="where to calibrate: cpu, cuda or npu; by default the accelerator, if any"
    )


def run(arguments: argparse.Namespace) -> None:
    if arguments.output is None and not arguments.dry_run:
        raise InputError("give the folder to write with -o DIR, or pass --dry-run")
    recipe = _recipe(arguments, arguments.scheme)
    calibration = _calibration(arguments, recipe)  # Both refuse before the slow steps.
    config = read_json(hub.locate(arguments.model, arguments.revision) / "config.json")
    if is_wemm(config):
        chosen = arguments.scheme or arguments.max_size or arguments.chip or arguments.group_size
        recipe = recipe if chosen else _recipe(arguments, METHOD)
        # It is tuned to embed, so the text that it would write says nothing of its work.
        calibration = calibration if arguments.calibrate or recipe.max_size else None
    if arguments.dry_run:
        from vllm_ext_ascend.cli._dry_run import describe

        lines = describe(arguments.model, arguments.revision, recipe, calibration)
    else:
        lines = _write(arguments, recipe, calibration)
    print(*lines, sep="\n")


def _write(
    arguments: argparse.Namespace, recipe: Recipe, calibration: Calibration | None
) -> Iterator[str]:
    from vllm_ext_ascend.quantizer.convert import quantize

    report = quantize(
        arguments.model,
        arguments.output,
        revision=arguments.revision,
        calibration=calibration,
        **vars(recipe),
    )
    before, after = report.bytes_before / 2**20, report.bytes_after / 2**20
    yield f"Wrote {arguments.output}: {after:.1f} MiB, {after / before:.3f} of {before:.1f} MiB"
    yield from report.lines()
    if not report.calibration and recipe.scheme != _DEFAULT:
        yield (
            f"Uncalibrated {recipe.scheme} can change a model's answers, a small model's above "
            "all. --calibrate lessens that."
        )
    command = ["vllm-ext-ascend", "compare", arguments.model, str(arguments.output), "CORPUS"]
    command += ["--revision", arguments.revision] if arguments.revision else []
    yield f"Before you ship it, compare it on text of your own:\n  {shlex.join(command)}"


def _recipe(arguments: argparse.Namespace, scheme: str | None) -> Recipe:
    usual = CHIPS[arguments.chip or "cpu"].fast[0] if arguments.max_size else _DEFAULT
    return Recipe(
        scheme or usual,
        arguments.group_size,
        arguments.keep,
        arguments.max_size,
        arguments.chip,
        arguments.int8_embedding,
    )


def _calibration(arguments: argparse.Namespace, recipe: Recipe) -> Calibration | None:
    asked = arguments.calibrate is not None
    if asked and arguments.no_calibrate:
        raise InputError("--calibrate and --no-calibrate contradict each other; drop one")
    if recipe.max_size and arguments.no_calibrate:
        raise InputError("--max-size measures each layer on text; drop --no-calibrate")
    usual = (recipe.scheme != _DEFAULT or recipe.max_size) and not arguments.no_calibrate
    for option in ("column", "encoding", *_FOR_CALIBRATION):
        any_text = option in _FOR_CALIBRATION
        if getattr(arguments, option) and not (
            arguments.calibrate or (any_text and (asked or usual))
        ):
            needed = "--calibrate" if any_text else "--calibrate CORPUS"
            raise InputError(f"--{option.replace('_', '-')} needs {needed}; add it")
    if not (asked or usual):
        return None
    files = arguments.calibrate
    corpus = Corpus(files, arguments.column, arguments.encoding) if files else None
    return Calibration(corpus, arguments.calibration_tokens, arguments.device, optional=not asked)
