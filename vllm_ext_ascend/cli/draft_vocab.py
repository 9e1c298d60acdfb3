"""Write a draft vocabulary: the tokens that a corpus uses most, for a cheaper MTP drafter."""

import argparse
from collections import Counter

from vllm_ext_ascend.cli._arguments import add_corpus, add_model_and_output
from vllm_ext_ascend.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_and_output(parser, "FILE")
    add_corpus(parser, "corpus", "best the model's own answers")
    parser.add_argument(
        "--size", metavar="N", type=int, default=32768, help="tokens to keep (default: 32768)"
    )


def run(arguments: argparse.Namespace) -> None:
    from tqdm import tqdm

    from vllm_ext_ascend.corpora.corpus import Corpus
    from vllm_ext_ascend.draft import token_counts
    from vllm_ext_ascend.draft.drafters import text_config
    from vllm_ext_ascend.draft.vocab import write_draft_vocab
    from vllm_ext_ascend.files import hub
    from vllm_ext_ascend.files.disk import read_json, refuse_existing

    refuse_existing(arguments.output)
    corpus = Corpus(arguments.corpus, arguments.column, arguments.encoding)
    folder = hub.locate(arguments.model, arguments.revision)
    config, tokenizer = read_json(folder / "config.json"), hub.load_tokenizer(folder)
    text = text_config(config)
    if not isinstance(vocab_size := text.get("vocab_size") or config.get("vocab_size"), int):
        raise InputError(f"{folder / 'config.json'} has no vocab_size; give a text model")
    special = token_counts.special_tokens(tokenizer, config)
    special, size = special | token_counts.special_tokens(tokenizer, dict(text)), arguments.size
    if not len(special) < size < vocab_size:
        raise InputError(
            f"--size is {size}, but must lie between the {len(special)} special tokens and the "
            f"vocabulary's {vocab_size}"
        )
    files = {
        file: token_counts.count_tokens(
            tqdm(file, file.path.name, unit=" passages", disable=None, leave=False), tokenizer
        )
        for file in corpus.files
    }
    ranked = sum((counts.ranked for counts in files.values()), Counter[int]())
    if not ranked:
        raise InputError("the corpus holds no text; give one like the model's answers")
    token_ids = token_counts.choose_tokens(ranked, special, size, vocab_size)
    write_draft_vocab(arguments.output, token_ids, vocab_size, tokenizer)
    unseen = sum(token not in ranked and token not in special for token in token_ids)
    print(
        f"Wrote {arguments.output}: {size} of {vocab_size} tokens, chosen from {ranked.total()} "
        f"of text; {len(special)} are special, and {unseen} that it lacks fill the rest"
    )
    for file, counts in files.items():
        path = file.path
        print(file.summary())
        if held_out := counts.held_out.total():
            print(f"{path}: covers {counts.coverage(token_ids):.1%} of {held_out} held-out tokens")
        elif counts.ranked:
            print(f"{path}: too short to hold a part out, so its coverage is unknown")
