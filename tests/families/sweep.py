"""Serve each family in each format against its decoded twin, and write docs/families.md's table.

Given some families' names, it runs those and writes nothing.
"""

import contextlib
import functools
import gc
import importlib
import io
import multiprocessing
import os
import sys
import tempfile
import traceback
from collections import defaultdict
from pathlib import Path

import torch

from tests.families import catalog, checkpoints
from tests.quantizer.families import read_config
from tests.support import layouts, oracle
from tests.support.engine import PROMPTS, WITHOUT_PLUGIN, in_process, next_logits, with_engine

PAGE = Path(__file__).parents[2] / "docs" / "families.md"
RIGHT, WRONG = "right", "**wrong**"
INT8 = '`"weights": "int8"`'
WRITERS = {"`quantize`": checkpoints.ours, "GPTQ": checkpoints.gptq, "AWQ": checkpoints.awq}
COLUMNS = (*WRITERS, INT8)
# For the norm of the logits' error, over the norm of the logits.
TOLERANCES = {"float32": 0.002, "bfloat16": 0.05, INT8: 0.1}
_HEADING = "### Results\n"
_PROMPT = PROMPTS[1:2]
_SMALL = {"max_model_len": 32, "max_num_batched_tokens": 32, "kv_cache_memory_bytes": 2**24}


def verdicts(name, columns=COLUMNS):
    """Return "right", or what happened instead, for each of a family's columns."""
    return in_process(_verdicts, name, columns)


def _verdicts(name, columns):
    torch.set_num_threads(1)  # A process with a pool of threads cannot fork.
    with tempfile.TemporaryDirectory() as root:
        dense = Path(root, "dense")
        catalog.save(name, dense)
        import_ahead(dense)
        return {
            c: _verdict(dense, c, catalog.dtype(name)).replace(str(dense), "MODEL") for c in columns
        }


def import_ahead(dense):
    from vllm import ModelRegistry
    from vllm.model_executor.layers.quantization import get_quantization_config

    for module in ("vllm.v1.worker.cpu_worker", "vllm_ext_ascend.kernels"):
        importlib.import_module(module)
    get_quantization_config("fp8")  # It imports all the others.
    ModelRegistry._try_load_model_cls(read_config(dense)["architectures"][0])


def _verdict(dense, column, dtype):
    folder = twin = dense
    options = {"hf_overrides": {"ext_ascend": {"weights": "int8"}}}
    if column in WRITERS:
        folder, options = dense.with_name(WRITERS[column].__name__), {"quantization": "ext_ascend"}
        twin = layouts.decoded(folder)
        with contextlib.redirect_stderr(io.StringIO()) as said:
            WRITERS[column](dense, folder)
        if not twin.exists():
            return f"refused: {said.getvalue().rpartition('error: ')[2].strip()}"
    got, failure = _serve(folder, {}, dtype=dtype, **options)
    if failure.startswith("InputError"):
        return failure.replace("InputError", "refused")
    tolerance = TOLERANCES.get(column, TOLERANCES[dtype])
    if not failure and _error(got, oracle.next_logits(twin, _PROMPT)) < tolerance:
        return RIGHT
    # What stock vLLM does to the dense twin is not the loader's doing.
    stock, stocks_failure = _serve(twin, WITHOUT_PLUGIN, dtype=dtype)
    if stocks_failure:
        return f"unproven: stock vLLM fails on the dense twin ({stocks_failure})"
    if failure:
        return f"{WRONG}: {failure}"
    error = _error(got, stock)
    return "as stock" if error < tolerance else f"{WRONG}: off by {error:.3f}"


def _serve(folder, env, **options):
    """Return the logits and "", or None and an error. A family's engines share its imports."""
    ours, theirs = multiprocessing.Pipe(duplex=False)
    fork = multiprocessing.get_context("fork")
    fork.Process(target=lambda: theirs.send(_logits(folder, env, options))).start()
    theirs.close()
    return ours.recv()


def _logits(folder, env, options):
    os.environ.update(env)
    gc.collect = lambda *_: 0  # It would take half of this process's short life.
    if options["dtype"] == "float32":  # Else vLLM packs convolutions for a kernel that lacks it.
        torch.cpu._is_avx512_bf16_supported = lambda: False
    job = functools.partial(next_logits, prompts=_PROMPT)
    try:
        return with_engine(job, folder, skip_tokenizer_init=True, **_SMALL, **options).numpy(), ""
    except Exception as error:
        traceback.print_exc()
        cause = str(error).strip() or f"`{traceback.extract_tb(error.__traceback__)[-1].line}`"
        return None, f"{type(error).__name__}: {cause.splitlines()[0]}"


def _error(got, expected):
    got, expected = torch.as_tensor(got), torch.as_tensor(expected)
    return ((got - expected).norm() / expected.norm()).item()


def results(found):
    """Return the manual's section, in which families with the same verdicts share a row."""
    alike = defaultdict(list)
    for name, row in sorted(found.items()):
        model_type, space, variant = name.partition(" ")
        # Stock's own error is no concern of the manual's.
        cells = ("unproven" if cell.startswith("unproven") else cell for cell in row.values())
        alike[" | ".join(cells)].append(f"`{model_type}`{space}{variant}")
    rows = (f"| {', '.join(names)} | {cells} |\n" for cells, names in alike.items())
    header = f"| Families | {' | '.join(COLUMNS)} |\n{'|---' * (1 + len(COLUMNS))}|\n"
    return f"{_HEADING}\n{header}{''.join(rows)}"


def main(names):
    found, wrong = {}, False
    for name in names or sorted(catalog.FAMILIES):
        with contextlib.redirect_stdout(io.StringIO()) as log:
            row = found[name] = verdicts(name)
        if any(verdict.startswith(WRONG) for verdict in row.values()):
            wrong = True
            print(log.getvalue(), file=sys.stderr)
        print(f"{name}: {'; '.join(row.values())}", flush=True)
    if not names:
        PAGE.write_text(PAGE.read_text().partition(_HEADING)[0] + results(found))
    return wrong


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
