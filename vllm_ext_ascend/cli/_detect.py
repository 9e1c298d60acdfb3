"""Learn what `serve` must tell vLLM about a model, and refuse a damaged one early."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from vllm_ext_ascend.constants import LOADER, METHOD, MODELSLIM_FILE
from vllm_ext_ascend.errors import InputError
from vllm_ext_ascend.files.disk import read_json
from vllm_ext_ascend.files.hub import locate, require_hub_name
from vllm_ext_ascend.files.shards import Header, model_headers
from vllm_ext_ascend.files.side_files import is_side_file
from vllm_ext_ascend.logs import logger
from vllm_ext_ascend.plugin.stock_kernels import missing_kernel, this_device
from vllm_ext_ascend.weights.layouts import LAYOUTS, declared_in, layout_of, method_of


@dataclass(frozen=True)
class Detected:
    """`quantization` is the flag that vLLM needs, and `reason` what stock has no kernel for."""

    config: Mapping[str, Any] = field(default_factory=dict)
    fp8_int4: bool = False
    quantization: str | None = None
    reason: str | None = None


def detect(model: str, revision: str | None, weights: bool = True) -> Detected:
    """A folder and a hub name take the same steps. Without `weights`, read only the config."""
    folder = _small_files(model, revision)
    if folder is None or not (folder / "config.json").exists():
        return Detected()
    config = read_json(folder / "config.json")
    declared = declared_in(folder, config)
    method = method_of(declared) if declared else METHOD
    elsewhere = not declared and (folder / MODELSLIM_FILE).exists()
    if not weights or elsewhere or method not in LAYOUTS:
        return Detected(config)
    if method != METHOD:
        reason = _missing_kernel(declared or {}, model, revision)
        return Detected(config, quantization=reason and LOADER, reason=reason)
    layout = layout_of(declared or {"quant_method": METHOD})
    headers = _headers(model, revision, folder)
    marked = (layout.marks_module(name.rpartition(".")[2], h) for name, h in headers.items())
    if headers and (declared or any(marked)):
        layout.read(headers)
        return Detected(config, fp8_int4=True, quantization=None if declared else METHOD)
    return Detected(config, fp8_int4=bool(declared))


def _small_files(model: str, revision: str | None) -> Path | None:
    if "://" in model or Path(model).is_file():  # Only vLLM can read these.
        return None
    if not Path(model).exists():
        require_hub_name(model)
    try:
        return locate(model, revision)
    except InputError as error:  # vLLM may still find it, and has the last word.
        logger.warning("Nothing is detected: %s", error)
        return None


def _headers(model: str, revision: str | None, folder: Path) -> Mapping[str, Header]:
    """A fault in weights that are here stops `serve`. They may also be in another format."""
    here = any(not is_side_file(path) for path in folder.glob("*.safetensors"))
    try:
        return model_headers(model, revision)
    except InputError as error:
        if here:
            raise
        if not Path(model).exists():
            logger.warning("No quantization is detected: %s", error)
        return {}


def _missing_kernel(config: Mapping[str, Any], model: str, revision: str | None) -> str | None:
    try:
        modules = layout_of(config).read(model_headers(model, revision))
    except InputError:  # This plugin cannot serve it, so stock has the last word.
        return None
    return missing_kernel(method_of(config), modules.values(), this_device())
