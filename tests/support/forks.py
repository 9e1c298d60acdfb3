"""Start processes from fork servers that have already imported vLLM, one for each engine."""

import contextlib
import functools
import multiprocessing
import os
import sys
from multiprocessing import forkserver
from pathlib import Path
from unittest import mock

import psutil
import pytest
import torch

from tests.support import ascend, gpu_engine, npu_double

_CONTEXT = multiprocessing.get_context("forkserver")


@contextlib.contextmanager
def forked(on, env, log, function, *arguments):
    """Yield a process that runs `function` and writes to `log`. It ends with its descendants."""
    child = _CONTEXT.Process(target=_enter, args=(on, env, log, function, arguments))
    with mock.patch.object(
        forkserver, "connect_to_new_process", _server(on).connect_to_new_process
    ):
        child.start()
    try:
        yield child
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            for process in psutil.Process(child.pid).children(recursive=True):
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
        child.kill()
        child.join()


@functools.cache
def _server(on):
    """`multiprocessing` itself keeps only one, and a chip is fixed once vLLM is imported."""
    env = {}
    if on in ascend.CHIPS:
        npu_double.schemas()
        if torch.accelerator.is_available():
            pytest.skip("the double of the NPU is for a machine with no device")
        env = ascend.environment(on)
    server = forkserver.ForkServer()
    server.set_forkserver_preload(["torch", "tests.support.preload"])
    with mock.patch.dict(os.environ, env), mock.patch("sys.path", _path(env) + sys.path):
        server.ensure_running()
    return server


def _path(env):
    return list(filter(None, env.get("PYTHONPATH", "").split(os.pathsep)))


def _enter(on, env, log, function, arguments):
    # A child gets the parent's path, which lacks what this server's environment adds.
    sys.path[:0] = _path(os.environ)
    os.environ.update(env)
    if ascend.is_double() and Path.cwd() == Path(__file__).parents[2]:
        os.chdir(Path.home())  # A scratch folder. vllm-ascend 0.35 writes `runtime/` where it runs.
    output = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    for descriptor in (1, 2):
        os.dup2(output, descriptor)
    sys.stdout.reconfigure(line_buffering=True)
    import tests.support.preload  # noqa: F401  The server hides a failure to import it.

    if gpu_engine.is_double(on):
        gpu_engine.install()
    function(*arguments)
