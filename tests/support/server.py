"""Start `vllm-ext-ascend serve` as a user would, with settings that make it quick."""

import contextlib
import json
import os
import re
import runpy
import sys
import time

import requests

from examples.server import COMMAND, CPU_DEFAULTS, await_health, free_address, serving
from tests.support import ascend
from tests.support.engine import GRAPH_SIZES, never_compile
from tests.support.forks import forked

_SHORT = ["--max-model-len", "1024", "--max-num-batched-tokens", "1024"]
QUICK = ["--enforce-eager", *_SHORT]
_OFF_THE_CPU = ["--dtype", "float16", "--max-num-seqs", "8", "--gpu-memory-utilization", "0.3"]
ENV = {
    "TORCH_COMPILE_DISABLE": "1",
    # The worker runs inside the engine's process, which saves importing vLLM once more.
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
}


def server(model, log, *options):
    return serving([COMMAND, "serve", model, *QUICK, *options], log, ENV)


@contextlib.contextmanager
def forked_server(model, log, *options, on="cpu", graphs=False, plain=False, env=None):
    """Like `server`, on any engine, and without importing vLLM again. `plain` is `vllm serve`."""
    flags = [*_SHORT, "--compilation-config", json.dumps(GRAPH_SIZES)] if graphs else [*QUICK]
    flags += _OFF_THE_CPU if on != "cpu" else []
    flags += ascend.GRAPH_FLAGS if graphs and on in ascend.CHIPS else []
    address, url = free_address()
    words = list(map(str, ["serve", model, *flags, *options, *address]))
    env = {**(CPU_DEFAULTS if on == "cpu" else {}), **(env or {})}
    log.write_text("")
    with forked(on, env, log, _serve, words, plain) as child:
        await_health(url, child.is_alive, log)
        yield url


def _serve(words, plain):
    if "--enforce-eager" in words:
        never_compile()
    os.execve = _run_module
    if plain:
        _run_module(None, [sys.executable, "-m", "vllm.entrypoints.cli.main", *words], {})
    else:
        from vllm_ext_ascend.cli import main

        main(words)


def _run_module(_, command, env):
    """Stands for `execve` of `python -m MODULE ...`."""
    os.environ.update(env)
    sys.argv = command[2:]
    runpy.run_module(sys.argv[0], run_name="__main__")


def until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)


def error_message(reply, status=400):
    """Return the message of an error in vLLM's shape."""
    assert reply.status_code == status, reply.text
    error = reply.json()["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    assert error["code"] == status
    return error["message"]


def counter(metrics, name):
    return sum(map(float, re.findall(rf"^{name}\S* (\S+)$", metrics, re.MULTILINE)))


def computed_tokens(server):
    metrics = requests.get(f"{server.url}/metrics", timeout=60).text
    asked, cached = (counter(metrics, f"vllm:prefix_cache_{n}_total") for n in ("queries", "hits"))
    return asked - cached
