"""AutoRound's layout: GPTQ's or AWQ's tensors, with settings for each layer in `extra_config`."""

import contextlib
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from vllm_ext_ascend.errors import InputError
from vllm_ext_ascend.files.shards import Header
from vllm_ext_ascend.weights.awq import Awq
from vllm_ext_ascend.weights.gptq import Gptq
from vllm_ext_ascend.weights.layout import REQUANTIZE, Headers, Layout, StoredModule

if TYPE_CHECKING:
    import torch

_USUAL = "auto_round:auto_gptq"
# Each `packing_format`, as the layout and the format in which it is stored.
_PACKINGS: dict[str, tuple[type[Layout], str]] = {
    _USUAL: (Gptq, "gptq"),
    "auto_round": (Gptq, "gptq_v2"),
    "auto_round:gptqmodel": (Gptq, "gptq_v2"),
    "auto_round:auto_awq": (Awq, "gemm"),
}
_DEFAULTS = {"bits": 4, "group_size": 128, "sym": True}


class AutoRound(Layout):
    method = "auto-round"
    pads_biases = True
    output_dim = 1

    def __init__(self, config: Mapping[str, Any]) -> None:
        backend = str(config.get("backend"))  # Where early releases name the packing.
        packing = config.get("packing_format") or (backend if ":" in backend else _USUAL)
        if (kind := config.get("data_type", "int")) != "int" or packing not in _PACKINGS:
            raise InputError(
                f"quantization_config has {kind} weights in the packing_format {packing}, but only "
                f"integers in {', '.join(_PACKINGS)} are read; {REQUANTIZE}"
            )
        self._kind, self._format = _PACKINGS[packing]
        self._settings = _DEFAULTS | _stated(config)
        self._extra = config.get("extra_config") or {}
        self._decoder = self._layout(_DEFAULTS)

    def marks_module(self, leaf: str, header: Header) -> bool:
        return self._decoder.marks_module(leaf, header)

    def read_module(self, name: str, headers: Headers) -> StoredModule:
        layout = self._layout(self._settings | _stated(self._exception(name)))
        return layout.read_module(name, headers)

    def decode(self, module: StoredModule, leaf: str, tensor: "torch.Tensor") -> "torch.Tensor":
        return self._decoder.decode(module, leaf, tensor)

    def _layout(self, settings: Mapping[str, Any]) -> Layout:
        return self._kind({**settings, "format": self._format})

    def _exception(self, name: str) -> Mapping[str, Any]:
        """A key is a module's name, the end of one, or a pattern."""
        if name in self._extra:
            return self._extra[name]
        for key, changes in self._extra.items():
            with contextlib.suppress(re.error):
                pattern = set(key) & set("*+?^$()[]{}|\\")
                if re.search(key, name) if pattern else name.endswith(f".{key}"):
                    return changes
        return {}


def _stated(config: Mapping[str, Any]) -> dict[str, Any]:
    return {key: config[key] for key in _DEFAULTS if config.get(key) is not None}
