"""Refuse to reload from a checkpoint that the running layers would misread."""

from collections.abc import Callable, Iterator
from typing import Any

import torch

from vllm_ext_ascend.constants import METHOD
from vllm_ext_ascend.errors import InputError
from vllm_ext_ascend.files import hub
from vllm_ext_ascend.files.disk import read_json
from vllm_ext_ascend.files.loading import Weights
from vllm_ext_ascend.files.shards import FLOATS, Header, model_headers
from vllm_ext_ascend.layers.config import ExtAscendConfig
from vllm_ext_ascend.weights.layouts import declared_in, layout_of
from vllm_ext_ascend.weights.ngram_tables import without_tables
from vllm_ext_ascend.weights.stacks import Stacks

_UNLIKE = "is not quantized like the running model"
_DTYPES = {
    **dict.fromkeys((torch.bfloat16, torch.float16, torch.float32), FLOATS[0]),
    **{torch.float8_e4m3fn: "F8_E4M3", torch.float8_e8m0fnu: "F8_E8M0", torch.uint8: "U8"},
    **{torch.int8: "I8", torch.int32: "I32", torch.int64: "I64"},
}


def reload_weights(
    original: Callable[..., None],
    worker: Any,
    weights_iterator: Weights | None = None,
    weights_path: str | None = None,
    is_checkpoint_format: bool = True,
    **kwargs: Any,
) -> None:
    """A folder or a list is checked before any weight changes, and a stream as it passes."""
    config, weights = worker.vllm_config.quant_config, weights_iterator
    ours = isinstance(config, ExtAscendConfig)
    if ours and any(hasattr(layer, "w13_weight_list") for layer in worker.get_model().modules()):
        raise InputError("experts that move between ranks cannot be reloaded; start a new server")
    if ours and weights is None:
        model = worker.model_config
        path, revision = (weights_path, None) if weights_path else (model.model, model.revision)
        if difference := _difference(config, path, revision):
            raise InputError(f"{path} {_UNLIKE}: {difference}; start a new server for it")
    elif isinstance(config, ExtAscendConfig) and weights is not None and is_checkpoint_format:
        if isinstance(weights, Iterator):
            weights = _checked(config, weights, "the model is half updated, so start it again")
        else:
            weights = list(_checked(config, weights, "start a new server for it"))
    original(worker, weights, weights_path, is_checkpoint_format, **kwargs)


def _checked(config: ExtAscendConfig, weights: Weights, fix: str) -> Weights:
    for name, tensor in weights:
        header = Header(_DTYPES.get(tensor.dtype, str(tensor.dtype)), tuple(tensor.shape))
        if _misfits(config, name, header):
            raise InputError(f"the update {_UNLIKE}: {name} is in another form; {fix}")
        yield name, tensor


def _misfits(config: ExtAscendConfig, name: str, header: Header) -> bool:
    """A tensor of a quantized module must be like the stored one, and no other may hold codes."""
    module, _, leaf = name.rpartition(".")
    if module not in config.inventory.modules:
        codes = leaf in ("weight", "weight_packed", "qweight") and header.dtype not in FLOATS
        return codes and header != config.inventory.headers.get(name)
    stored = config.inventory.headers.get(name)
    if stored is None or stored.shape != header.shape:
        return True
    return stored.dtype != header.dtype and not {stored.dtype, header.dtype} <= set(FLOATS)


def _difference(config: ExtAscendConfig, path: str, revision: str | None) -> str | None:
    folder, layout = hub.locate(path, revision), config.layout
    # Weights alone, as a trainer may write them, are read in the running layout, and may be fewer.
    if whole := (folder / "config.json").exists():
        declared = declared_in(folder, read_json(folder / "config.json"))
        if not declared and config.get_name() == METHOD:
            declared = {"quant_method": METHOD}
        layout = layout_of(declared) if declared else None
    new, old = (each.encoding if each else "dense" for each in (layout, config.layout))
    if new != old:
        return f"it is {new}, not {old}"
    if layout is None and (whole or not any(folder.glob("*.safetensors"))):
        return None
    headers, known = model_headers(path, revision, config.load_format), config.inventory.modules
    if layout is None:
        codes = (name for name, header in headers.items() if _misfits(config, name, header))
        return next((f"{name} is not dense" for name in codes), None)
    try:
        modules = layout.read(headers := without_tables(Stacks(headers).headers))
    except InputError as error:
        return f"its tensors are in another form ({error})"
    stored = {name.rpartition(".")[0] for name in headers}
    names = (name for name in modules | known if whole or name in stored)
    changed = (name for name in names if modules.get(name) != known.get(name))
    return next((f"{name} is stored in another form" for name in changed), None)
