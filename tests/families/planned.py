"""Hold `plan` against the model that vLLM loads, for each family in three formats.

Given some families' names, it runs those. It prints a table, and fails if any row is off.
"""

import contextlib
import functools
import io
import json
import multiprocessing
import sys
import tempfile
import traceback
from pathlib import Path
from unittest import mock

import torch

from tests.families import catalog, checkpoints, sweep
from tests.support.engine import configured, in_process
from vllm_ext_ascend.cli import main as command

TOLERANCE = 0.03
INT8 = {"ext_ascend": {"weights": "int8"}}
# The options of each, for vLLM's Python interface and for its command line.
FORMATS = {
    "BF16": ({}, []),
    "int8": ({"hf_overrides": INT8}, ["--hf-overrides", json.dumps(INT8)]),
    "AWQ": ({"quantization": "ext_ascend"}, ["--quantization", "ext_ascend"]),
}


def plan(model, *options, chip="cpu"):
    with contextlib.redirect_stdout(io.StringIO()) as out:
        assert not command(["plan", str(model), "--chip", chip, "--json", *map(str, options)])
    return json.loads(out.getvalue())


def parameter_bytes(model):
    storages = (parameter.untyped_storage() for parameter in model.parameters())
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def cache_bytes(config):
    """Return the bytes of a token and of a request's states, by vLLM's own specs."""
    token = state = 0
    for layer in config.compilation_config.static_forward_context.values():
        own = not getattr(layer, "kv_sharing_target_layer_name", None)
        spec = own and hasattr(layer, "get_kv_cache_spec") and layer.get_kv_cache_spec(config)
        if hasattr(spec, "shapes"):
            sizes = zip(spec.shapes, spec.dtypes, strict=True)
            state += sum(torch.Size(shape).numel() * dtype.itemsize for shape, dtype in sizes)
        elif spec:
            token += spec.real_page_size_bytes // spec.block_size
    return token, state


def rows(name):
    """Return, for each format, what is planned and what is held, or why there is no model."""
    return in_process(_rows, name)


def _rows(name):
    torch.set_num_threads(1)  # A process with a pool of threads cannot fork.
    with tempfile.TemporaryDirectory() as root:
        catalog.save(name, dense := Path(root, "dense"))
        checkpoints.awq(dense, awq := Path(root, "awq"))
        sweep.import_ahead(dense)
        return {
            form: _in_a_fork(functools.partial(_row, awq if form == "AWQ" else dense, form))
            for form in FORMATS
        }


def _row(folder, form):
    from vllm.model_executor.model_loader import get_model

    options, flags = FORMATS[form]
    options = options | {"dtype": "bfloat16", "skip_tokenizer_init": True, "max_model_len": 32}
    # The CPU would move dense weights into oneDNN, where they cannot be counted.
    dispatch = "vllm.model_executor.layers.utils.dispatch_cpu_unquantized_gemm"
    try:
        with mock.patch(dispatch), configured(folder, **options) as config:
            held = parameter_bytes(get_model(vllm_config=config)), *cache_bytes(config)
    except Exception as error:
        return f"not loaded: {type(error).__name__}"
    found = plan(folder, "--dtype", "bfloat16", *flags)
    keys = ("weight_bytes_per_device", "cache_bytes_per_token", "state_bytes_per_request")
    return tuple(map(found.get, keys)), held


def _in_a_fork(function):
    def answer():
        try:
            theirs.send(function())
        except Exception:
            theirs.send(f"failed: {traceback.format_exc()}")

    ours, theirs = multiprocessing.Pipe(duplex=False)
    multiprocessing.get_context("fork").Process(target=answer).start()
    theirs.close()
    return ours.recv()


def verdict(row):
    """Return the planned weights over the held ones, and what is off."""
    if isinstance(row, str):
        return row
    (weights, *caches), (held, *held_caches) = row
    faults = [" off"] * (abs(weights / held - 1) > TOLERANCE)
    faults += [f" off: a cache of {caches}, not {held_caches}"] * (caches != held_caches)
    return f"{weights / held:.3f}{''.join(faults)}"


def main(names):
    wrong = False
    for name in names or sorted(catalog.FAMILIES):
        with contextlib.redirect_stdout(io.StringIO()):
            found = {form: verdict(row) for form, row in rows(name).items()}
        wrong |= any(" off" in each or "failed" in each for each in found.values())
        print(f"{name}: {'; '.join(f'{form} {each}' for form, each in found.items())}", flush=True)
    return wrong


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
