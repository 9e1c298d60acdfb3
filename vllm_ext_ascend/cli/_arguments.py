"""Arguments that several commands share."""

import argparse
from pathlib import Path
from typing import TypeAlias

Commands: TypeAlias = "argparse._SubParsersAction[argparse.ArgumentParser]"


def add_model_and_output(parser: argparse.ArgumentParser, output: str) -> None:
    parser.add_argument("model", metavar="MODEL", help="a folder or a Hugging Face hub name")
    parser.add_argument(
        "-o", "--output", metavar=output, type=Path, required=True, help="must not exist yet"
    )
    parser.add_argument("--revision", help="the hub branch, tag or commit to read")
