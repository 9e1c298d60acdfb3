"""What a decision should be on the tiny tokenizer, worked out with Transformers alone."""

import functools
import os
import sys
import tempfile

import torch
from safetensors.torch import load_file, save_file

from tests.support import models, oracle
from tests.support.engine import in_process, never_compile
from tests.support.heads import DEFAULT_LABELS, ids_of
from tests.support.tokenizer import tiny_tokenizer
from vllm_ext_ascend.cli import main

CLASSES = [f"class {number}" for number in range(150)]  # More than a request can name.
SMALL = ["--max-model-len=256", "--max-num-batched-tokens=256", "--kv-cache-memory-bytes=67108864"]
model = functools.cache(oracle.transformers_model)


def tokens(text):
    """Spell the text a character at a time, unless it holds no `<`."""
    pieces = list(text) if "<" in text else [text]
    return [token for ids in tiny_tokenizer()(pieces).input_ids for token in ids]


def turn(text, reply):
    before = "<|im_start|>user\n"
    after = f"<|im_end|>\n<|im_start|>assistant\n<think></think>{reply}"
    return [*tiny_tokenizer().encode(before), *tokens(text), *tiny_tokenizer().encode(after)]


def prompt_ids(question, options):
    lines = "".join(f"\n({a}) {b} ({a})" for a, b in zip(DEFAULT_LABELS, options, strict=False))
    return turn(f"{question}\n{lines}", "The correct answer is (")


def label_logits(folder, question, *orders):
    logits = oracle.next_logits(folder, [prompt_ids(question, order) for order in orders])
    return logits[:, ids_of(DEFAULT_LABELS[: len(orders[0])])]


@torch.no_grad()
def by_text(folder, state, instructions, options):
    def likelihood(state, ids):
        prompt = turn(f"{state}\n\n{instructions}" if instructions else state, "Answer:")
        steps = model(folder)(torch.tensor([prompt + ids])).logits[0, len(prompt) - 1 : -1]
        return steps.log_softmax(1)[range(len(ids)), ids].sum()

    spelled = [tokens(f" {option}") for option in options]
    gains = [(likelihood(state, ids) - likelihood("N/A", ids)) / len(ids) ** 0.5 for ids in spelled]
    return torch.stack(gains).softmax(0).tolist()


def fit_endings(model, head, *options):
    """Fit a head with the command. Even a random model tells texts by their last letter."""
    rows = [f"{'ab'[n % 2] * (1 + n)} {end},{end * 3}\n" for end in "xyz" for n in range(4)]
    examples = head.with_suffix(".csv")
    examples.write_text("text,label\n" + "".join(rows))
    words = ["head", model, "--fit", examples, "-o", head, *options]
    if "--url" in options:
        assert main(list(map(str, words))) == 0
    else:
        in_process(command, *words)
    return head


def command(*words):
    """Run a command that starts an engine, and return what it prints."""
    never_compile()
    with tempfile.TemporaryFile("w+") as output:
        os.dup2(output.fileno(), 1)
        assert main([*map(str, words), *SMALL]) == 0
        sys.stdout.flush()
        output.seek(0)
        return output.read()


@torch.no_grad()
def by_file(folder, head, ids):
    rows = load_file(head)
    hidden = model(folder).model(torch.tensor([ids]))[0][0, -1]
    return (rows["weight"] @ hidden + rows["bias"]).softmax(0).tolist()


def fitted_rows():
    values = torch.randn(len(CLASSES), 129, generator=torch.Generator().manual_seed(0))
    return values[:, 1:] / 8, values[:, 0].clone()


def save_fitted_head(path, shift=0, **more):
    """`shift` gives each class another one's row."""
    weight, bias = (each.roll(shift, 0) for each in fitted_rows())
    tensors = {"weight": weight, "bias": bias, "token_ids": torch.arange(len(CLASSES))}
    metadata = {
        "format_version": "2",
        "classes": str(CLASSES).replace("'", '"'),
        "prompt": "[{text}]",
        "vocab_size": str(models.VOCAB),
    }
    save_file(tensors, path, metadata | more)
    return {"ext_ascend": {"head": str(path)}}


@torch.no_grad()
def by_fitted_head(folder, state, options, shift=0):
    weight, bias = (each.roll(shift, 0) for each in fitted_rows())
    hidden = model(folder).model(torch.tensor([tokens(f"[{state}]")]))[0][0, -1]
    return (weight @ hidden + bias)[[CLASSES.index(name) for name in options]].softmax(0).tolist()
