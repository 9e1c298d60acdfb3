"""Arguments that several commands share."""

import argparse
from pathlib import Path
from typing import TypeAlias

Commands: TypeAlias = "argparse._SubParsersAction[argparse.ArgumentParser]"


def add_model_and_output(parser: argparse.ArgumentParser, output: str) -> None:
    parser.add_argument("model", metavar="MODEL", help="a folder or a hub name")
    parser.add_argument(
        "-o", "--output", metavar=output, type=Path, required=True, help="must not exist yet"
    )
    parser.add_argument("--revision", help="the hub branch, tag or commit to read")


def add_corpus(parser: argparse.ArgumentParser, name: str, purpose: str) -> None:
    """Add `name`, an option or a positional, and `--column`: the arguments of a `Corpus`."""
    parser.add_argument(
        name,
        metavar="CORPUS",
        type=Path,
        nargs="+",
        help=f"{purpose}: files or folders of text, JSON Lines, JSON, CSV or Parquet",
    )
    parser.add_argument(
        "--column",
        metavar="NAME",
        action="append",
        help="the corpus's column or key that holds the text, if it is unusual; may be repeated",
    )
