"""Refuse to reload from a checkpoint that the running layers would misread."""

from collections.abc import Callable
from typing import Any

from vllm_ext_ascend.constants import METHOD
from vllm_ext_ascend.errors import InputError
from vllm_ext_ascend.files import hub
from vllm_ext_ascend.files.disk import read_json
from vllm_ext_ascend.layers.config import ExtAscendConfig, read_headers
from vllm_ext_ascend.weights.layouts import declared_in, layout_of


def reload_weights(
    original: Callable[..., None],
    worker: Any,
    weights_iterator: Any = None,
    weights_path: str | None = None,
    *args: Any,
    **kwargs: Any,
) -> None:
    """It checks before any weight changes, so the model goes on serving after a refusal."""
    config = worker.vllm_config.quant_config
    if isinstance(config, ExtAscendConfig) and weights_iterator is None:
        model = worker.model_config
        path, revision = (weights_path, None) if weights_path else (model.model, model.revision)
        if difference := _difference(config, path, revision):
            raise InputError(
                f"{path} is not quantized like the running model: {difference}; start a new "
                "server for it"
            )
    original(worker, weights_iterator, weights_path, *args, **kwargs)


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
    if layout is None:
        return None
    headers, known = read_headers(path, revision), config.inventory.modules
    try:
        modules = layout.read(headers)
    except InputError as error:
        return f"its tensors are in another form ({error})"
    stored = {name.rpartition(".")[0] for name in headers}
    names = (name for name in modules | known if whole or name in stored)
    changed = (name for name in names if modules.get(name) != known.get(name))
    return next((f"{name} is stored in another form" for name in changed), None)
