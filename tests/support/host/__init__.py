"""vLLM's official wheel on a CPU, over a test double of the operators that the wheel lacks.

From vLLM 0.35 the CPU platform uses the GPU's own runner, sampler and Triton kernels, so these
engines run them too, in Triton's interpreter. In a process with `environment()`, `import torch`
installs the double. `tests/conftest.py` turns it on wherever it is needed.
"""

import os
from importlib import metadata
from pathlib import Path

import torch

ROOT = Path(__file__).parents[3]


def vllm_builds():
    return list(metadata.distributions(name="vllm"))


def is_needed():
    """Whether vLLM is built for a device that this machine lacks."""
    for_devices = any("cpu" not in build.version for build in vllm_builds())
    return for_devices and not torch.accelerator.is_available()


def is_double():
    return os.getenv("HOST_DOUBLE") == "1"


def environment(root=ROOT):
    """`root` holds the `tests` package."""
    return {
        "HOST_DOUBLE": "1",
        "PYTHONPATH": os.pathsep.join(map(str, (root / "tests/support/host/site", root))),
        "VLLM_TARGET_DEVICE": "cpu",
        "CUDA_VISIBLE_DEVICES": "",  # vLLM then keeps Triton on, though it finds no driver.
    }
