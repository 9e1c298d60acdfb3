"""Write a head file: a model's output rows for some labels, or rows fitted to your examples."""

import argparse
from pathlib import Path

from vllm_ext_ascend.cli._arguments import (
    Commands,
    add_columns,
    add_encoding,
    add_model_and_output,
    question,
)
from vllm_ext_ascend.errors import InputError


def add_to(commands: Commands) -> None:
    parser = commands.add_parser("head", help=__doc__, description=__doc__)
    add_model_and_output(parser, "FILE")
    add_encoding(parser)
    rows = parser.add_mutually_exclusive_group()
    rows.add_argument(
        "--labels",
        metavar="LABEL",
        nargs="+",
        help="one token each; the default is A-Z, a-z, 0-9, the Greek letters, yes and no",
    )
    rows.add_argument("--labels-file", metavar="TEXT", type=Path, help="one label a line")
    rows.add_argument(
        "--fit",
        metavar="EXAMPLES",
        type=Path,
        help="train one row a class on the text and label columns of a CSV or JSON Lines file",
    )
    fitting = parser.add_argument_group("with --fit")
    fitting.add_argument(
        "--question", metavar="TEXT", type=question, help="what the labels answer about each text"
    )
    add_columns(fitting)
    fitting.add_argument(
        "--prompt", help="what the model reads, with {text} and, if you like, {question} in it"
    )
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    from vllm_ext_ascend.files.disk import refuse_existing

    refuse_existing(arguments.output)
    if arguments.fit:
        _fit(arguments)
    elif arguments.text_column or arguments.label_column or arguments.prompt or arguments.question:
        raise InputError(
            "--question, --text-column, --label-column and --prompt need --fit; add it"
        )
    else:
        _copy_rows(arguments)


def _copy_rows(arguments: argparse.Namespace) -> None:
    from vllm_ext_ascend.files.hub import load_tokenizer
    from vllm_ext_ascend.files.shards import Checkpoint
    from vllm_ext_ascend.head.file import write_head
    from vllm_ext_ascend.head.labels import label_tokens, read_labels
    from vllm_ext_ascend.head.stored_rows import read_head_rows

    labels = arguments.labels
    if arguments.labels_file:
        labels = read_labels(arguments.labels_file, arguments.encoding)
    elif arguments.encoding:
        raise InputError("--encoding needs --labels-file or --fit; add one")
    checkpoint = Checkpoint(arguments.model, arguments.revision)
    tokens = label_tokens(load_tokenizer(checkpoint.folder), labels)
    rows, vocab_size = read_head_rows(checkpoint, list(tokens.values()))
    write_head(arguments.output, rows, tokens, vocab_size)
    print(f"Wrote {arguments.output}: {len(rows)} of {vocab_size} rows, for {' '.join(tokens)}")


def _fit(arguments: argparse.Namespace) -> None:
    from vllm_ext_ascend.head.examples import read_examples

    if arguments.question is None and "{question}" in (arguments.prompt or ""):
        raise InputError("--prompt holds {question}; give it with --question")
    examples = read_examples(
        arguments.fit, arguments.text_column, arguments.label_column, arguments.encoding
    )

    from vllm_ext_ascend.head.fitting import fit_head
    from vllm_ext_ascend.head.quality import advice

    asked = arguments.question, arguments.prompt
    fitted = fit_head(arguments.model, arguments.revision, examples, arguments.output, *asked)
    rows, found = fitted.classifier, fitted.quality
    low, high = found.interval
    print(
        f"Wrote {arguments.output}: {len(fitted.classes)} classes, from {len(examples)} examples\n"
        f"Prompt: {fitted.wording}\n"
        f"Cross-validated, with regularisation {rows.shrinkage:g} and temperature "
        f"{rows.temperature:.3g}:\n"
        f"  accuracy {found.accuracy:.1%}, calibration error {found.calibration_error:.3f}\n"
        f"  the accuracy's interval is {low:.1%} to {high:.1%}; chance is {found.chance:.1%}\n"
        f"  {advice(found, len(examples))}"
    )
