"""Write a head file: the rows of a model's output layer for some labels."""

import argparse
from pathlib import Path

from vllm_ext_ascend.cli._arguments import Commands, add_model_and_output


def add_to(commands: Commands) -> None:
    parser = commands.add_parser("head", help=__doc__, description=__doc__)
    add_model_and_output(parser, "FILE")
    labels = parser.add_mutually_exclusive_group()
    labels.add_argument(
        "--labels",
        metavar="LABEL",
        nargs="+",
        help="one token each; the default is A-Z, a-z, 0-9, the Greek letters, yes and no",
    )
    labels.add_argument("--labels-file", metavar="TEXT", type=Path, help="one label a line")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    from vllm_ext_ascend.files.disk import refuse_existing
    from vllm_ext_ascend.files.hub import load_tokenizer
    from vllm_ext_ascend.files.shards import Checkpoint
    from vllm_ext_ascend.head.file import write_head
    from vllm_ext_ascend.head.labels import label_tokens, read_labels
    from vllm_ext_ascend.head.stored_rows import read_head_rows

    refuse_existing(arguments.output)
    labels = read_labels(arguments.labels_file) if arguments.labels_file else arguments.labels
    checkpoint = Checkpoint(arguments.model, arguments.revision)
    tokens = label_tokens(load_tokenizer(checkpoint.folder), labels)
    rows, vocab_size = read_head_rows(checkpoint, list(tokens.values()))
    write_head(arguments.output, rows, tokens, vocab_size)
    print(f"Wrote {arguments.output}: {len(rows)} of {vocab_size} rows, for {' '.join(tokens)}")
