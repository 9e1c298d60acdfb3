"""A vLLM worker extension that reports the memory that a running model's weights take."""

from pathlib import Path
from typing import Any

import requests

# vLLM's /collective_rpc route, which reaches the extension, exists only in development mode.
PROBE_OPTIONS = ["--worker-extension-cls", "examples.probe.WeightProbe"]
PROBE_ENV = {"VLLM_SERVER_DEV_MODE": "1", "PYTHONPATH": str(Path(__file__).parent.parent)}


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


def weight_bytes(url: str) -> int:
    reply = requests.post(f"{url}/collective_rpc", json={"method": "weight_bytes"}, timeout=60)
    reply.raise_for_status()
    return sum(map(int, reply.json()["results"]))
