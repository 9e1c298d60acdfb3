"""Write a head file: a model's output rows for some labels, or rows fitted to your examples.

With --fit, other options, such as --dtype, go to vLLM.
"""

import argparse
from pathlib import Path

from vllm_ext_ascend.cli._arguments import add_columns, add_encoding, question
from vllm_ext_ascend.cli._labelled import add_model, opened
from vllm_ext_ascend.errors import InputError

_FITTING = ("question", "text-column", "label-column", "prompt", "url", "api-key", "chat-template")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-o", "--output", metavar="FILE", type=Path, required=True, help="must not exist yet"
    )
    parser.add_argument("--revision", help="the hub branch, tag or commit to read")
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
        "--prompt",
        help="what the model reads, with {text} and, if you like, {question} in it",
        type=_words,
    )
    add_model(parser, fitting)


def _words(prompt: str) -> str:
    question(prompt)
    return prompt


def run(arguments: argparse.Namespace) -> None:
    from vllm_ext_ascend.files.disk import refuse_existing

    refuse_existing(arguments.output)
    if arguments.fit:
        _fit(arguments)
        return
    given = [f"--{name}" for name in _FITTING if getattr(arguments, name.replace("-", "_"))]
    if unused := given + arguments.vllm_options:
        raise InputError(
            f"{unused[0]} is not an option for the model's own rows; drop it or add --fit"
        )
    if arguments.model is None:
        raise InputError("give MODEL, a folder or a hub name")
    _copy_rows(arguments)


def _copy_rows(arguments: argparse.Namespace) -> None:
    from vllm_ext_ascend.decisions.labels import label_tokens, read_labels
    from vllm_ext_ascend.files.hub import load_tokenizer
    from vllm_ext_ascend.files.shards import Checkpoint
    from vllm_ext_ascend.head.file import write_head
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
    from vllm_ext_ascend.decisions.fitting.examples import read_examples
    from vllm_ext_ascend.decisions.fitting.selection import fit_head
    from vllm_ext_ascend.head.file import Wording

    if arguments.question is None and "{question}" in (arguments.prompt or ""):
        raise InputError("--prompt holds {question}; give it with --question")
    if arguments.prompt is not None:
        Wording(arguments.prompt)  # Which refuses a bad one before an engine starts.
    examples = read_examples(
        arguments.fit, arguments.text_column, arguments.label_column, arguments.encoding
    )
    if arguments.revision:
        arguments.vllm_options += ["--revision", arguments.revision]
    asked = arguments.question, arguments.prompt
    with opened(arguments, examples, "".join(filter(None, asked))) as model:
        fitted = fit_head(model, examples, *asked)
    fitted.save(arguments.output)
    print(fitted.report(arguments.output))
