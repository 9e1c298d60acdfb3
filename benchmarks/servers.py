"""How the benchmarks start servers that take turns on one device."""

import sys
from pathlib import Path

from benchmarks.timing import default_device
from examples.probe import PROBE_ENV, PROBE_OPTIONS
from vllm_ext_ascend.cli.serve import other_plugins

# A vLLM worker spins for a second after its last step, and would take a core from the next side.
REST_SECONDS = 1.25
VLLM_SERVE = (sys.executable, "-m", "vllm.entrypoints.cli.main", "serve")


def stock_command(model: str) -> tuple[list[str | Path], dict[str, str]]:
    """Return the command and the environment of a vLLM without this plugin."""
    env = PROBE_ENV | {"VLLM_PLUGINS": ",".join(other_plugins())}
    return [*VLLM_SERVE, model], env


def server_options() -> list[str]:
    # With no prefix cache a repeated input costs the same again, so all sides get the same ones.
    options = ["--enforce-eager", "--max-model-len", "512", "--no-enable-prefix-caching"]
    if default_device().type != "cpu":
        options += ["--gpu-memory-utilization", "0.25"]
    return [*options, *PROBE_OPTIONS]
