"""Mistral's own format, which vLLM prefers to the Transformers files that may lie beside it."""

import fnmatch
import re
from pathlib import Path
from typing import Any

from vllm_ext_ascend.files import hub
from vllm_ext_ascend.files.disk import read_json

WEIGHTS, INDEX = "consolidated*.safetensors", "consolidated.safetensors.index.json"
PARAMS = "params.json"
_KEYS = {
    "dim": "hidden_size",
    "n_layers": "num_hidden_layers",
    "n_heads": "num_attention_heads",
    "n_kv_heads": "num_key_value_heads",
    "tied_embeddings": "tie_word_embeddings",
}
_LEAVES = {"qscale_weight": "weight_scale", "qscale_act": "input_scale"}
_BLOCKS = {"attention": "self_attn", "feed_forward": "mlp"}
_MODULES = {
    **{f"w{part}": f"{part}_proj" for part in "qkvo"},
    **{"w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"},
    **{"wq_a": "q_a_proj", "wq_b": "q_b_proj", "wkv_b": "kv_b_proj"},
    "wkv_a_with_mqa": "kv_a_proj_with_mqa",
}
_IN_A_LAYER = re.compile(rf"layers\.(\d+)\.({'|'.join(_BLOCKS)})\.({'|'.join(_MODULES)})")


def weight_files(model: str, revision: str | None, folder: Path) -> list[str]:
    """Return the names of the model's files of weights in this format."""
    names = [path.name for path in folder.glob(WEIGHTS)]
    if not names and (folder / PARAMS).exists() and not Path(model).is_dir():
        names = fnmatch.filter(hub.file_names(model, revision), WEIGHTS)
    return sorted(names)


def reads_params(model: str, revision: str | None, folder: Path, config_format: str) -> bool:
    """Whether `params.json` describes the model, given vLLM's `--config-format`."""
    if config_format != "auto" or not (folder / PARAMS).exists():
        return config_format == "mistral"
    return bool(weight_files(model, revision, folder))


def read_params(folder: Path) -> dict[str, Any]:
    """Return it in the words of `config.json`, which fills its gaps."""
    params = {_KEYS.get(key, key): value for key, value in read_json(folder / PARAMS).items()}
    other = read_json(folder / "config.json") if (folder / "config.json").exists() else {}
    other = other | (other.pop("text_config", None) or {}) | {"tie_word_embeddings": False}
    if quantization := params.pop("quantization", None):
        static = quantization.get("qscheme_act") != "NO_SCALES"
        fp8 = {"quant_method": "fp8", "activation_scheme": "static" if static else "dynamic"}
        params["quantization_config"] = fp8 if "qformat_weight" in quantization else quantization
    experts = (params.get("moe") or {}).get("num_experts")
    return other | {"model_type": "transformer", "num_local_experts": experts} | params


def usual_leaf(name: str) -> str:
    """Return a tensor's name, with its scales called as in other checkpoints."""
    module, dot, leaf = name.rpartition(".")
    return module + dot + _LEAVES.get(leaf, leaf)


def usual_module(name: str) -> str:
    """Return the name of vLLM's layer for a module. Other formats' names stay as they are."""
    if match := _IN_A_LAYER.fullmatch(name):
        return f"model.layers.{match[1]}.{_BLOCKS[match[2]]}.{_MODULES[match[3]]}"
    return name
