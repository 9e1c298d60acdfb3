"""Calibrate a small model of each family in every way: it must gain, or be refused with the cause.

Given some families' names, it runs only those.
"""

import contextlib
import io
import random
import sys
import tempfile
from pathlib import Path

import torch
import transformers

from tests.families import catalog, checkpoints
from tests.quantizer.families import decoded, load
from tests.support import layouts
from vllm_ext_ascend.cli import main

GAINS, WRONG = "gains", "**wrong**"


class RefusedError(Exception):
    pass


def _words(seed, count):
    return " ".join(random.Random(seed).choices(["one", "two", "ten", "net"], k=count))


@torch.no_grad()
def verdict(name):
    with tempfile.TemporaryDirectory() as root:
        catalog.save(name, dense := Path(root, "dense"))
        (corpus := Path(root, "corpus.txt")).write_text(_words(0, 128))
        ids = torch.tensor(
            [transformers.AutoTokenizer.from_pretrained(dense).encode(_words(1, 30))]
        )
        right = load(dense)(ids, use_cache=False).logits

        def error(label, *options):
            command = ["quantize", dense, "-o", folder := Path(root, label), *options]
            with contextlib.redirect_stderr(io.StringIO()) as said:
                if main(list(map(str, command))):
                    cause = said.getvalue().rpartition("error: ")[2].strip()
                    raise RefusedError(f"{label}: {cause}".replace(str(dense), "MODEL"))
            checkpoints.write_twin(dense, folder, decoded(folder))
            got = load(layouts.decoded(folder))(ids, use_cache=False).logits
            return float((got - right).norm() / right.norm())

        try:
            plain = error("plain", "--scheme", "w4a16", "--no-calibrate")
            files = (*dense.glob("*.safetensors"), *Path(root, "plain").glob("*.safetensors"))
            budget = sum(path.stat().st_size for path in files) // 2
            errors = {
                "GPTQ": error("GPTQ", "--scheme", "w4a16", "--calibrate", corpus),
                "smoothing": error("smoothing", "--scheme", "w8a8", "--calibrate", corpus),
                "a budget": error("budget", "--max-size", f"{budget}B", "--calibration-tokens", 24),
            }
        except RefusedError as refusal:
            return f"refused: {refusal}"
    worse = [f"{way} {value:.3f}" for way, value in errors.items() if not value < plain]
    return f"{WRONG}: {', '.join(worse)}, against {plain:.3f} for plain int4" if worse else GAINS


def sweep(names):
    wrong = False
    for name in names or sorted(catalog.FAMILIES):
        with contextlib.redirect_stdout(io.StringIO()):
            found = verdict(name)
        wrong |= found.startswith(WRONG)
        print(f"{name}: {found}", flush=True)
    return wrong


if __name__ == "__main__":
    sys.exit(sweep(sys.argv[1:]))
