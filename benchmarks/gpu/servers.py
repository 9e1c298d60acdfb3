"""The sides of the GPU benchmark: their models, their options, and how they start together."""

import contextlib
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers

from benchmarks import wemm
from benchmarks.checkpoints import FOLDER
from benchmarks.servers import stock_command
from examples.server import serving
from vllm_ext_ascend.decisions.wording import TOPICS
from vllm_ext_ascend.head.file import Wording, write_fitted_head

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
HEAD = FOLDER / "gpu" / "head.safetensors"
CLASSES = [
    f"{act} {thing}"
    for act in ("open", "close", "change", "find")
    for thing in ("an account", "a card", "a transfer", "a loan", "a receipt")
]
_QWEN3 = {"vocab_size": 151_936, "head_dim": 128, "num_attention_heads": 32, "dtype": "bfloat16"}
CONFIGS = {
    "Qwen3-8B": transformers.Qwen3Config(
        architectures=["Qwen3ForCausalLM"],
        hidden_size=4096,
        intermediate_size=12288,
        num_hidden_layers=36,
        num_key_value_heads=8,
        **_QWEN3,
    ),
    # Half of its 48 layers.
    "Qwen3-30B-A3B": transformers.Qwen3MoeConfig(
        architectures=["Qwen3MoeForCausalLM"],
        hidden_size=2048,
        moe_intermediate_size=768,
        num_hidden_layers=24,
        num_key_value_heads=4,
        num_experts=128,
        num_experts_per_tok=8,
        norm_topk_prob=True,
        **_QWEN3,
    ),
    # A draft step reads 10 experts, however many there are.
    "Qwen3-Next": transformers.Qwen3NextConfig(
        architectures=["Qwen3NextForCausalLM"],
        num_hidden_layers=4,
        num_experts=32,
        dtype="bfloat16",
    ),
}
OPTIONS = {
    "served-model-name": "model",
    "worker-extension-cls": "benchmarks.gpu.worker.GpuProbe",
    "max-model-len": 4096,
    "max-num-seqs": 128,
    "max-num-batched-tokens": 8192,
    "kv-cache-memory-bytes": 3 * 2**30,
    "gpu-memory-utilization": 0.05,  # Only checked against the memory that is free at the start.
    "compilation-config": {"cudagraph_capture_sizes": [1, 4, 16, 64, 128]},
}


class Side(NamedTuple):
    """`settings` are this plugin's. Without them, the side is stock vLLM."""

    model: str
    settings: Mapping[str, Any] | None = None
    options: Mapping[str, Any] = {}
    env: Mapping[str, str] = {}


_DRAWN = {"load-format": "drawn"}
_FP8 = _DRAWN | {"quantization": "fp8_per_channel"}
_HUMMING = {
    "VLLM_HUMMING_ONLINE_QUANT_CONFIG": '{"dtype": "int8", "hadamard_block_size": 128}',
    "VLLM_HUMMING_INPUT_QUANT_CONFIG": '{"dtype": "int8"}',
}


def _drafting(**options: str) -> dict[str, Any]:
    speculative = {"method": "mtp", "num_speculative_tokens": 3, **options}
    return {"load-format": "planted", "speculative-config": speculative, "max-num-seqs": 16}


DENSE = {
    "int8": Side("Qwen3-8B", {"weights": "int8", "heads": {"intent": str(HEAD)}}, _DRAWN),
    "BF16": Side("Qwen3-8B", options=_DRAWN),
    "fp8_per_channel": Side("Qwen3-8B", options=_FP8),
    "Humming's int8": Side("Qwen3-8B", None, _DRAWN | {"quantization": "humming"}, _HUMMING),
}
OTHERS = {
    "int4": Side("Qwen3-30B-A3B", {"weights": "int4"}, _DRAWN),
    "FP8 experts": Side("Qwen3-30B-A3B", options=_FP8),
    "int4 draft head": Side("Qwen3-Next", {"draft_head": "int4"}, _drafting()),
    "FP8 draft head": Side("Qwen3-Next", options=_drafting(draft_lm_head_quantization="fp8")),
    "WeMM": Side("WeMM-2B", {}, {"runner": "pooling", "quantization": "fp8_int4"}),
}


def save_models() -> None:
    """Only their configs and a tokenizer, which has a third of their vocabulary."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(TOKENIZER)
    for name, config in CONFIGS.items():
        for part in (config, tokenizer):
            part.save_pretrained(HEAD.with_name(name))
    config = CONFIGS["Qwen3-8B"]
    rows = torch.randn(len(CLASSES), config.hidden_size) / 64, torch.zeros(len(CLASSES))
    HEAD.unlink(missing_ok=True)
    write_fitted_head(HEAD, *rows, CLASSES, Wording(TOPICS), None, config.vocab_size)


def folder_of(model: str) -> Path:
    return HEAD.with_name(model) if model in CONFIGS else wemm.checkpoints(depth=24)[1]


@contextlib.contextmanager
def started(sides: Mapping[str, Side]) -> Iterator[Callable[[str], str]]:
    """Yield a function that gives a side's address, or raises what stopped its start."""
    save_models()
    with contextlib.ExitStack() as stack, ThreadPoolExecutor(len(sides)) as threads:

        def start(name: str, side: Side) -> str:
            command, env = stock_command(str(folder_of(side.model)))
            if side.settings is not None:
                command += _flags({"hf-overrides": {"ext_ascend": side.settings}})
                env["VLLM_PLUGINS"] += ",ext_ascend"
            command += _flags({**OPTIONS, **side.options})
            return stack.enter_context(
                serving(command, HEAD.with_name(name + ".log"), {**env, **side.env})
            )

        starts = {name: threads.submit(start, name, side) for name, side in sides.items()}
        wait(starts.values())
        yield lambda name: starts[name].result()


def _flags(options: Mapping[str, Any]) -> Sequence[str]:
    words = ((k, json.dumps(v) if isinstance(v, dict) else v) for k, v in options.items())
    return [f"--{name}={value}" for name, value in words]
