"""Write the table of launch lines in docs/plan.md, with `plan`.

The shapes are those that the models' cards give, and Transformers' defaults where they agree.
`tests/cli/test_plan.py` holds each to its published count of parameters.
"""

import contextlib
import io
import json
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from vllm_ext_ascend.cli import main as command

PAGE = Path(__file__).parents[1] / "docs" / "plan.md"
HEADER = "| Model | Chip | Devices | Weights on each | Cache, in tokens | Options of `serve` |\n"
_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
# An A3 is counted in dies, each of which is like an A2.
_CHIPS = {"A2": "A2", "A3": "A3", "cuda": "H100"}


def _config(
    architecture: str, layers: int, width: int, heads: int, kv_heads: int, **others: Any
) -> dict[str, Any]:
    return {
        "architectures": [f"{architecture}ForCausalLM"],
        **{"num_hidden_layers": layers, "hidden_size": width, "dtype": "bfloat16"},
        **{"num_attention_heads": heads, "num_key_value_heads": kv_heads},
        **others,
    }


_QWEN = {"vocab_size": 151936, "head_dim": 128, "max_position_embeddings": 40960}
_QWEN_MOE = _QWEN | {"num_experts": 128, "num_experts_per_tok": 8}
_LONG = {"max_position_embeddings": 262144}
# Each model's published count of parameters, in billions and without MTP, and its config.
MODELS: dict[str, tuple[float, dict[str, Any]]] = {
    "Qwen/Qwen3-8B": (8.2, _config("Qwen3", 36, 4096, 32, 8, intermediate_size=12288, **_QWEN)),
    "Qwen/Qwen3-32B": (32.8, _config("Qwen3", 64, 5120, 64, 8, intermediate_size=25600, **_QWEN)),
    "Qwen/Qwen3-30B-A3B": (
        30.5,
        _config("Qwen3Moe", 48, 2048, 32, 4, moe_intermediate_size=768, **_QWEN_MOE),
    ),
    "meta-llama/Llama-3.3-70B-Instruct": (
        70.6,
        _config("Llama", 80, 8192, 64, 8, intermediate_size=28672, vocab_size=128256)
        | {"max_position_embeddings": 131072},
    ),
    "Qwen/Qwen3-Next-80B-A3B-Instruct": (80, _config("Qwen3Next", 48, 2048, 16, 2, **_LONG)),
    "zai-org/GLM-4.5-Air": (
        106,
        _config("Glm4Moe", 46, 4096, 96, 8, head_dim=128, num_nextn_predict_layers=1),
    ),
    "Qwen/Qwen3-235B-A22B-FP8": (
        235,
        _config("Qwen3Moe", 94, 4096, 64, 4, moe_intermediate_size=1536, **_QWEN_MOE)
        | {"quantization_config": _FP8},
    ),
    "meituan-longcat/LongCat-Flash-Chat": (
        560,
        {"architectures": ["LongcatFlashForCausalLM"], "num_layers": 28, "dtype": "bfloat16"},
    ),
    "deepseek-ai/DeepSeek-V3.1": (
        671,
        _config("DeepseekV3", 61, 7168, 128, 128, num_nextn_predict_layers=1)
        | {"quantization_config": _FP8, "max_position_embeddings": 163840},
    ),
}


def plan(config: dict[str, Any], *options: str) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()) as out:
        Path(folder, "config.json").write_text(json.dumps(config))
        if command(["plan", folder, "--json", *options]):
            raise SystemExit(1)
    return dict(json.loads(out.getvalue()))


def rows(name: str) -> Iterator[str]:
    config, before = MODELS[name][1], None
    for index, (chip, shown) in enumerate(_CHIPS.items()):
        found = plan(config, "--chip", chip)
        if not found["fits"]:
            found = plan(config, "--chip", chip, "--devices", str(found["least_devices"]))
        options = re.sub(r"^\S+ serve \S+ ?", "", found["command"])
        cells = (
            *("" if index else name, shown, found["devices_used"]),
            f"{found['weight_bytes_per_device'] / 2**30:.1f} GiB",
            f"{round(found['cache_tokens'], -3):,}",
            f"`{options}`" if options else "None",
        )
        if cells[2:] != before:
            yield f"| {' | '.join(map(str, cells))} |\n".replace("|  |", "| |")
        before = cells[2:]


def main() -> None:
    table = "".join(row for name in MODELS for row in rows(name))
    start = PAGE.read_text().partition(HEADER)[0]
    PAGE.write_text(f"{start}{HEADER}{'|---' * 6}|\n{table}")


if __name__ == "__main__":
    main()
