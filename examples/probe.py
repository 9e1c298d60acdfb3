"""A vLLM worker extension that reports a running model's weights and operators."""

import sys
from pathlib import Path
from typing import Any

import requests

from vllm_ext_ascend.patching import wrap

# vLLM's /collective_rpc route, which reaches the extension, exists only in development mode.
PROBE_OPTIONS = ["--worker-extension-cls", "examples.probe.WeightProbe"]
PROBE_ENV = {"VLLM_SERVER_DEV_MODE": "1", "PYTHONPATH": str(Path(__file__).parent.parent)}
ROTATION = "matmul (each token is rotated once)"


class WeightProbe:
    def weight_bytes(self: Any) -> str:
        """Sum the parameters, and the dense weights that vLLM's CPU backend moves out of them."""
        model = self.get_model()
        total = sum(parameter.nbytes for parameter in model.parameters())
        for layer in model.modules():
            if hasattr(layer, "cpu_linear") and not layer.weight.numel():
                rows = sum(layer.output_partition_sizes)
                columns = getattr(layer, "input_size_per_partition", layer.input_size)
                total += rows * columns * layer.params_dtype.itemsize
        return str(total)

    def operators(self) -> str:
        """Return those that the NPU's double ran since the last call, with experts' rotations."""
        calls = sys.modules["torch_npu"].calls
        experts: Any = sys.modules.get("vllm_ext_ascend.layers.experts.ascend")
        if experts and not hasattr(experts.times_blocks, "__wrapped__"):
            wrap(experts, "times_blocks", lambda turn, *args: calls.append(ROTATION) or turn(*args))
        seen, calls[:] = ",".join(calls), []
        return seen


def weight_bytes(url: str) -> int:
    return sum(map(int, _of_each_rank(url, "weight_bytes")))


def operators(url: str) -> list[str]:
    return _of_each_rank(url, "operators")[0].split(",")


def _of_each_rank(url: str, method: str) -> list[str]:
    reply = requests.post(f"{url}/collective_rpc", json={"method": method}, timeout=60)
    reply.raise_for_status()
    return list(reply.json()["results"])
