"""Run a real server on this machine for the length of a `with` block."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import requests

COMMAND = Path(sys.executable).with_name("vllm-ext-ascend")
# Read by vLLM's CPU backend alone. By default it takes most of the memory and idles one core.
CPU_DEFAULTS = {"VLLM_CPU_KVCACHE_SPACE": "1", "VLLM_CPU_NUM_OF_RESERVED_CPU": "0"}
LOCAL = {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "VLLM_NO_USAGE_STATS": "1"}
START_SECONDS = 900


@contextlib.contextmanager
def serving(
    command: Sequence[str | Path], log: Path, env: Mapping[str, str] | None = None
) -> Iterator[str]:
    """Start `command` on a free port, and yield its address once it is healthy."""
    address, url = free_address()
    with log.open("w") as output:
        server = subprocess.Popen(
            [*command, *address],
            env={**CPU_DEFAULTS, **LOCAL, **os.environ, **(env or {})},
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    try:
        await_health(url, lambda: server.poll() is None, log)
        yield url
    finally:
        server.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            server.wait(30)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)  # Workers that outlived it.
        server.wait()


def answer(url: str, question: str) -> str:
    body: dict[str, Any] = {"messages": [{"role": "user", "content": question}], "temperature": 0}
    body |= {"max_tokens": 16, "stop": ".", "include_stop_str_in_output": True}
    reply = requests.post(f"{url}/v1/chat/completions", json=body, timeout=900)
    reply.raise_for_status()
    return str(reply.json()["choices"][0]["message"]["content"])


def free_address() -> tuple[list[str], str]:
    """Return the flags and the URL of a free port on this machine."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    return ["--host", "127.0.0.1", "--port", str(port)], f"http://127.0.0.1:{port}"


def await_health(url: str, alive: Callable[[], bool], log: Path) -> None:
    deadline = time.monotonic() + START_SECONDS
    while not _healthy(url):
        if not alive() or time.monotonic() > deadline:
            raise RuntimeError(f"the server did not start:\n{log.read_text()[-6000:]}")
        time.sleep(0.2)


def _healthy(url: str) -> bool:
    try:
        return requests.get(f"{url}/health", timeout=10).ok
    except requests.RequestException:
        return False
