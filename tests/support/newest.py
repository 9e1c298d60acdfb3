"""Use the Transformers of `.venv-next`, for a model that an older one lacks or names apart."""

import functools
import pickle
import subprocess
import sys
import tempfile
import types
from pathlib import Path

import torch

from tests.support import oracle

IS_HERE = Path(sys.prefix).name == ".venv-next"
_CODE = "import sys, pickle as p; p.dump(p.load(sys.stdin.buffer)(), open(sys.argv[1], 'wb'))"


def call(function, *arguments, **options):
    if IS_HERE:
        return function(*arguments, **options)
    python = Path(sys.prefix).with_name(".venv-next") / "bin" / "python"
    with tempfile.NamedTemporaryFile() as result:
        job = pickle.dumps(functools.partial(function, *arguments, **options))
        subprocess.run([python, "-c", _CODE, result.name], input=job, check=True)
        return pickle.load(result)


def transformers_model(folder):
    if IS_HERE:
        return oracle.transformers_model(folder)
    return lambda tokens, **_: types.SimpleNamespace(logits=call(_logits, folder, tokens))


@torch.no_grad()
def _logits(folder, tokens):
    return oracle.transformers_model(folder)(tokens, use_cache=False).logits
