"""The layouts that can be read, by the `quant_method` that names them."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from vllm_ext_ascend.errors import InputError
from vllm_ext_ascend.files.disk import read_json
from vllm_ext_ascend.weights.auto_round import AutoRound
from vllm_ext_ascend.weights.awq import Awq
from vllm_ext_ascend.weights.compressed_tensors import CompressedTensors
from vllm_ext_ascend.weights.fp8 import Fp8, Mxfp8
from vllm_ext_ascend.weights.fp8_int4 import Fp8Int4, declared_quantization
from vllm_ext_ascend.weights.gptq import Gptq
from vllm_ext_ascend.weights.layout import Layout
from vllm_ext_ascend.weights.modelopt import ModelOpt
from vllm_ext_ascend.weights.mxfp4 import Mxfp4

_ALL = (AutoRound, Awq, CompressedTensors, Fp8, Fp8Int4, Gptq, ModelOpt, Mxfp4, Mxfp8)
LAYOUTS: dict[str, type[Layout]] = {layout.method: layout for layout in _ALL}
# Other spellings, and the names that vLLM writes over a checkpoint's own.
_SPELLINGS = {
    "compressed_tensors": "compressed-tensors",
    "auto_round": "auto-round",
    **dict.fromkeys(ModelOpt.stock_names, "modelopt"),
    "deepseek_v4_fp8": "fp8",
    "gpt_oss_mxfp4": "mxfp4",
}


def method_of(config: Mapping[str, Any]) -> str:
    """Return the method that a checkpoint declares, spelt as in `LAYOUTS`."""
    method = str(config.get("quant_method") or (config.get("producer") or {}).get("name")).lower()
    if method == "mxfp4" and "config_groups" in config:  # vLLM's name for Kimi K3's.
        return CompressedTensors.method
    return _SPELLINGS.get(method, method)


def declared_in(folder: Path, config: Mapping[str, Any]) -> Mapping[str, Any] | None:
    """Return a model's `quantization_config`. Older ModelOpt checkpoints have a file for it."""
    beside = folder / "hf_quant_config.json"
    declared = declared_quantization(config) or (read_json(beside) if beside.exists() else None)
    if declared and "expert_dtype" in config:  # DeepSeek-V4 has it a level up.
        return {"expert_dtype": config["expert_dtype"], **declared}
    return declared


def layout_of(config: Mapping[str, Any]) -> Layout:
    if (method := method_of(config)) not in LAYOUTS:
        raise InputError(
            f"quantization_config has the method {method}, but this plugin reads "
            f"{', '.join(LAYOUTS)}; drop --quantization"
        )
    return LAYOUTS[method](config)
