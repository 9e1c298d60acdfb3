"""Run two models through vLLM, and say how far the second is from the first.

Other options, such as --tensor-parallel-size, go to vLLM.
"""

import argparse
import itertools
import json
import math
import sys
import textwrap
from collections.abc import Iterator
from typing import Any

from vllm_ext_ascend import settings
from vllm_ext_ascend.cli import _vllm_options as vllm_options
from vllm_ext_ascend.cli._arguments import add_corpus
from vllm_ext_ascend.cli._detect import CHOICES, detect, held_as, this_device
from vllm_ext_ascend.corpora.corpus import Corpus
from vllm_ext_ascend.errors import InputError
from vllm_ext_ascend.planning.loader import choose_loader
from vllm_ext_ascend.quantizer.recipe import token_count

QUESTIONS = (
    "What is the capital of France?",
    "What is 12 times 7?",
    "Write a Python function that reverses a string.",
)
_COLUMN = 48


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="ORIGINAL", help="a folder or a hub name")
    parser.add_argument("other", metavar="OTHER", help="its compressed copy, likewise")
    add_corpus(parser, "corpus", "text like the model's work, which it was not calibrated on")
    parser.add_argument("--revision", help="the hub branch, tag or commit of ORIGINAL")
    parser.add_argument(
        "--tokens", metavar="N", type=token_count, default=4096, help="to score; by default 4096"
    )
    parser.add_argument(
        "--prompt", action="append", help="a question for both to answer; may be repeated"
    )
    parser.add_argument(
        "--quantization", "-q", help="vLLM's option, for OTHER alone; by default as `serve` sets it"
    )
    for key, choices in CHOICES.items():
        parser.add_argument(
            f"--{key}", choices=choices, help=f"the {settings.KEY} setting, for OTHER alone"
        )
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument("--max-kl", metavar="KL", type=float, help="exit with 3 above this KL")
    parser.set_defaults(vllm_options=[])


def run(arguments: argparse.Namespace) -> int:
    if arguments.max_kl is not None and not arguments.max_kl >= 0:
        raise InputError(f"--max-kl is {arguments.max_kl}; give 0 or more, such as 0.1")
    vllm_options.require_vllm()
    corpus = Corpus(arguments.corpus, arguments.column, arguments.encoding)
    # A prompt that comes in one piece would never read the cache.
    pieces = ["--long-prefill-token-threshold", "32"] if arguments.cache else []
    shared = [*pieces, *arguments.vllm_options]
    first = _options(arguments.model, shared, arguments.revision)
    asked = {key: value for key in CHOICES if (value := getattr(arguments, key))}
    second = _options(arguments.other, shared, None, arguments.quantization, **asked)
    from vllm_ext_ascend.quantizer.comparison import Served, compare

    result = compare(
        Served(arguments.model, first, arguments.revision),
        Served(arguments.other, second),
        corpus,
        arguments.tokens,
        arguments.prompt or QUESTIONS,
    )
    print(corpus.summary(), file=sys.stderr)
    if arguments.json:  # JSON has no NaN or infinity, which a broken model gives.
        print(json.dumps(json.loads(json.dumps(result), parse_constant=lambda _: None), indent=2))
    else:
        print(*_lines(result), sep="\n")
    if arguments.max_kl is not None and not result["kl"] <= arguments.max_kl:
        print(f"KL {result['kl']:.4g} is above --max-kl {arguments.max_kl:g}", file=sys.stderr)
        return 3
    return 0


def _options(
    model: str, shared: list[str], revision: str | None, method: str | None = None, **asked: str
) -> list[str]:
    overrides = vllm_options.json_object(vllm_options.parse(shared), vllm_options.OVERRIDES)
    if settings.KEY in overrides:
        raise InputError(
            f"{settings.KEY} in {vllm_options.OVERRIDES} would change both models alike; pass "
            "--weights, --activations or --cache, which are for OTHER alone"
        )
    found = detect(model, revision, **vllm_options.for_reading(vllm_options.parse(shared)))
    method = method or ("fp8_int4" if found.fp8_int4 else found.quantization)
    if found.stored and asked:  # Refuse now what would stop OTHER after ORIGINAL's whole run.
        choose_loader(found.stored, this_device(), settings.checked(asked), method)
    added = {settings.KEY: (held_as({}, found.config) | asked) or None}
    options = [*vllm_options.with_keys(shared, vllm_options.OVERRIDES, added)]
    options += ["--quantization", method] if method else []
    return options + (["--revision", revision] if revision else [])


def _lines(result: dict[str, Any]) -> Iterator[str]:
    original, other = result["original"], result["other"]
    sizes = [f"{side['bytes'] / 2**20:,.1f} MiB" for side in (original, other)]
    yield f"Size        {sizes[0]} -> {sizes[1]} ({result['size_ratio']:.3f}) in memory"
    yield f"KL          {result['kl']:.4f} nats a token, over {result['positions']:,} tokens"
    yield f"Same top-1  {result['same_top1']:.1%}"
    yield f"Perplexity  {original['perplexity']:.2f} -> {other['perplexity']:.2f}"
    if not math.isfinite(result["kl"]):
        yield "A model's logits are not finite; try a wider --dtype."
    yield ""
    yield from _side_by_side(original["model"], other["model"])
    for answer in result["answers"]:
        yield f"\n> {answer['prompt']}"
        yield from _side_by_side(answer["original"], answer["other"])


def _side_by_side(*texts: str) -> Iterator[str]:
    # A broken model may write control characters.
    shown = ("".join(c if c.isprintable() or c == "\n" else " " for c in text) for text in texts)
    columns = (
        [row for line in text.splitlines() for row in textwrap.wrap(line, _COLUMN)]
        for text in shown
    )
    for left, right in itertools.zip_longest(*columns, fillvalue=""):
        yield f"{left:{_COLUMN}} | {right}".rstrip()
