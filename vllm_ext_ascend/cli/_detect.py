"""Learn what `serve` must tell vLLM about a model, and refuse a damaged one early."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from vllm_ext_ascend.constants import METHOD
from vllm_ext_ascend.errors import first_line
from vllm_ext_ascend.files.disk import read_json
from vllm_ext_ascend.files.hub import require_hub_name
from vllm_ext_ascend.files.shards import Checkpoint, Header
from vllm_ext_ascend.logs import logger
from vllm_ext_ascend.models.wemm import is_wemm
from vllm_ext_ascend.weights.fp8_int4 import (
    check_quantization_config,
    declared_quantization,
    is_compressed,
    read_layout,
)

# Other formats with scales that describe themselves outside config.json.
_OTHER_FORMATS = ("hf_quant_config.json", "quant_model_description.json")


@dataclass(frozen=True)
class Detected:
    config: Mapping[str, Any] = field(default_factory=dict)
    fp8_int4: bool = False


def detect(model: str, revision: str | None) -> Detected:
    folder = Path(model)
    if "://" in model:  # An object store, which only vLLM can read.
        return Detected()
    if not folder.exists():
        require_hub_name(model)
        return _detect_on_hub(model, revision)
    if not (folder / "config.json").exists():
        return Detected()
    config = read_json(folder / "config.json")
    declared = declared_quantization(config)
    if declared:
        if declared.get("quant_method") != METHOD:
            return Detected(config)
        check_quantization_config(declared)
    elif not any(folder.glob("*.safetensors")) or any(
        (folder / name).exists() for name in _OTHER_FORMATS
    ):
        return Detected(config)
    return Detected(config, _holds_fp8_int4(Checkpoint(model).headers(), bool(declared)))


def _holds_fp8_int4(headers: Mapping[str, Header], declared: bool) -> bool:
    if declared or any(is_compressed(name, header) for name, header in headers.items()):
        return bool(read_layout(headers))
    return False


def _detect_on_hub(model: str, revision: str | None) -> Detected:
    """Download no weights: where they go is vLLM's business."""
    from huggingface_hub import get_safetensors_metadata, hf_hub_download

    try:
        config = read_json(Path(hf_hub_download(model, "config.json", revision=revision)))
        if declared_quantization(config) or not is_wemm(config):
            return Detected(config)
        files = get_safetensors_metadata(model, revision=revision).files_metadata.values()
    except Exception as error:  # vLLM knows more places, such as ModelScope.
        logger.warning("Cannot look into %s, so nothing is detected: %s", model, first_line(error))
        return Detected()
    headers = {n: Header(t.dtype, tuple(t.shape)) for f in files for n, t in f.tensors.items()}
    return Detected(config, _holds_fp8_int4(headers, declared=False))
