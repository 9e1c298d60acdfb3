"""Serve a real mixture of experts as int8 on two ranks, through vllm-ascend's graph compiler."""

import itertools
import json
import shlex
import shutil
from pathlib import Path

from examples.models import download
from examples.probe import PROBE_ENV, PROBE_OPTIONS, operators, weight_bytes
from examples.server import COMMAND, answer, serving
from tests.support import ascend

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
QUESTION = "What is the capital of France?"
RANKS = ["--tensor-parallel-size", "2", "--enable-expert-parallel"]
INT8 = ["--hf-overrides", json.dumps({"ext_ascend": {"weights": "int8"}})]
# These only shorten the start, and fit the double's memory.
QUICK = ["--max-model-len", "128", "--max-num-batched-tokens", "128", "--max-num-seqs", "1"]
QUICK += ["--max-cudagraph-capture-size", "1", "--kv-cache-memory-bytes", "64M"]
_INT8 = {"num_bits": 8, "type": "int", "symmetric": True}
_LINEARS = {
    "targets": ["Linear"],
    "weights": _INT8 | {"strategy": "channel", "dynamic": False},
    "input_activations": _INT8 | {"strategy": "token", "dynamic": True},
}
VENDORS_W8A8 = {
    "quant_method": "compressed-tensors",
    "format": "int-quantized",
    "config_groups": {"all": _LINEARS},
    "ignore": ["lm_head", "re:.*gate$"],
}


def one_layer(url: str) -> tuple[str, list[str]]:
    """Return the answer, and the prompt's operators from one layer's attention to the next's."""
    operators(url)
    text, calls = answer(url, QUESTION), operators(url)
    first, second, *_ = (index for index, name in enumerate(calls) if "infer_attention" in name)
    return text, calls[first:second]


def show(scratch: Path) -> None:
    original, log = download(MODEL), scratch / "server.log"
    dense = sum(shard.stat().st_size for shard in original.glob("*.safetensors"))
    serve, options = [str(COMMAND.with_name("vllm")), "serve"], [*RANKS, *QUICK, *PROBE_OPTIONS]
    env = PROBE_ENV | ascend.environment("A2")
    print(f"$ {shlex.join(['vllm', 'serve', MODEL, *INT8, *RANKS, *QUICK])}", flush=True)
    with serving([*serve, original, *INT8, *options], log, env) as url:
        (text, ours), held = one_layer(url), weight_bytes(url)
    for words in ("enable_npugraph_ex is enabled", "These layers can get", "Layer block_sparse"):
        lines = (line.rpartition("] ")[2] for line in log.read_text().splitlines() if words in line)
        print(*(f"  {line}" for line in dict.fromkeys(lines)), sep="\n")
    print(f"\n  Weights on both ranks: {held / 2**20:.0f} MiB, {held / dense:.2f} of BF16")
    print(f"\n  > {QUESTION}\n  {text}\n", flush=True)

    # Two layers of the same shapes, with random weights, on vllm-ascend without this plugin.
    folder = scratch / "w8a8"
    shutil.copytree(original, folder, ignore=shutil.ignore_patterns("*.safetensors*"))
    config = json.loads((folder / "config.json").read_text())
    config |= {"num_hidden_layers": 2, "quantization_config": VENDORS_W8A8}
    (folder / "config.json").write_text(json.dumps(config))
    env |= {"VLLM_PLUGINS": ascend.PLUGINS}
    with serving([*serve, folder, "--load-format", "dummy", *options], log, env) as url:
        vendors = one_layer(url)[1]
    rows = itertools.zip_longest(ours, vendors, fillvalue="")
    for row in (("One layer with this plugin", "With vllm-ascend's own W8A8"), *rows):
        print("  {:42}{}".format(*row))
