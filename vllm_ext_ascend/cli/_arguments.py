"""Arguments that several commands share."""

import argparse
from pathlib import Path


def add_model_and_output(
    parser: argparse.ArgumentParser, output: str, required: bool = True
) -> None:
    parser.add_argument("model", metavar="MODEL", help="a folder or a hub name")
    parser.add_argument(
        "-o", "--output", metavar=output, type=Path, required=required, help="must not exist yet"
    )
    parser.add_argument("--revision", help="the hub branch, tag or commit to read")


def add_columns(parser: argparse._ActionsContainer) -> None:
    """Add the arguments of `read_examples`."""
    parser.add_argument("--text-column", metavar="NAME", help="if it is not text")
    parser.add_argument("--label-column", metavar="NAME", help="if it is not label or category")


def question(text: str) -> str:
    if not text.strip() or text.encode(errors="ignore").decode() != text:
        raise argparse.ArgumentTypeError("give the question in words, as UTF-8")
    return text.strip()


def add_corpus(parser: argparse.ArgumentParser, name: str, purpose: str, nargs: str = "+") -> None:
    """Add `name`, an option or a positional, and the other arguments of a `Corpus`."""
    parser.add_argument(
        name,
        metavar="CORPUS",
        type=Path,
        nargs=nargs,
        help=f"{purpose}: files or folders of text, JSON Lines, JSON, CSV or Parquet",
    )
    parser.add_argument(
        "--column",
        metavar="NAME",
        action="append",
        help="the corpus's column or key that holds the text, if it is unusual; may be repeated",
    )
    add_encoding(parser)


def add_encoding(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--encoding",
        metavar="NAME",
        type=_encoding,
        help="of the text files, such as cp1250 or gbk; by default it is detected in each",
    )


def _encoding(name: str) -> str:
    try:
        "a".encode(name)
    except (LookupError, ValueError):
        raise argparse.ArgumentTypeError(
            f"{name!r} is not a text encoding; give one such as utf-8, cp1250 or gbk"
        ) from None
    return name
