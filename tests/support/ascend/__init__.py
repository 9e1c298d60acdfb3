"""vllm-ascend's own platform, worker and runner on a CPU, over a test double of the device.

In a process with `environment(chip)`, `import torch` installs the double, as it would load
torch_npu, and vLLM finds `NPUPlatform` by its entry point. Tests start here: `support.engine`.
"""

import functools
import json
import os
import sys
import tempfile
from pathlib import Path

from huggingface_hub.constants import HF_HOME

CHIPS = ("A2", "A3", "950", "310P")
PLUGINS = "ascend,ascend_kv_connector,ascend_model_loader,ascend_service_profiling,ascend_model"
# The vendor's graph compiler and fusion passes take time to start, so most tests leave them out.
_UNFUSED = ("enable_npugraph_ex", "fuse_norm_quant", "fuse_qknorm_rope", "fuse_muls_add")
GRAPH_CONFIG = {"ascend_compilation_config": dict.fromkeys(_UNFUSED, False)}
GRAPH_FLAGS = ["--additional-config", json.dumps(GRAPH_CONFIG)]
ALIASING_IS_AN_ERROR = "TORCHINDUCTOR_ERROR_ON_CUSTOM_OP_ALIASING"
_HERE = Path(__file__).parent


def environment(chip):
    vendor = Path(sys.prefix) / "vendor"
    paths = [vendor, vendor / "compiler", _HERE / "site", os.getenv("PYTHONPATH"), _HERE.parents[2]]
    return {
        "NPU_DOUBLE_CHIP": chip,
        "HOST_DOUBLE": "0",
        "CUDA_VISIBLE_DEVICES": "0",  # If it is empty, vLLM keeps Triton on even for the 310P.
        "PYTHONPATH": os.pathsep.join(str(path) for path in paths if path),
        "HOME": _home().name,  # vllm-ascend writes logs and a config there.
        "HF_HOME": HF_HOME,
        "VLLM_TARGET_DEVICE": "empty",  # As vllm-ascend's images build vLLM.
        "VLLM_WORKER_MULTIPROC_METHOD": "fork",
        "VLLM_USE_AOT_COMPILE": "0",
        "VLLM_DISABLE_COMPILE_CACHE": "1",
        "TORCHINDUCTOR_AUTOGRAD_CACHE": "0",  # vllm-ascend 0.30 is for an older torch than ours.
        ALIASING_IS_AN_ERROR: "0",  # The vendor's rotary embedding and reductions return inputs.
    }


@functools.cache
def _home():
    return tempfile.TemporaryDirectory(prefix="npu-double-")


def is_double():
    return "NPU_DOUBLE_CHIP" in os.environ


def activity(worker):
    """For `llm.collective_rpc`: what the double saw since the last call. None on other engines.

    `calls` names the vendor's operators in order, `replays` counts replays of graphs, and `waits`
    names what made the host wait for the device while a graph was captured.
    """
    if not is_double():
        return None
    from tests.support.ascend.graphs import Graph

    calls = sys.modules["torch_npu"].calls
    seen = {"calls": calls[:], "replays": Graph.replays, "waits": sorted(Graph.waits)}
    calls.clear()
    Graph.replays, Graph.waits = 0, set()
    return seen
