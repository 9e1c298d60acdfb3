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
_DENSE = (16, 32)
# With either, the weights are for inputs that AutoRound's own loader rotates.
_ROTATIONS = ("rotation_config", "spinquant_config")


class AutoRound(Layout):
    method = "auto-round"
    stock_names = ("auto-round", "inc")
    pads_biases = True
    output_dim = 1

    def __init__(self, config: Mapping[str, Any]) -> None:
        backend = str(config.get("backend"))  # Where early releases name the packing.
        packing = config.get("packing_format") or (backend if ":" in backend else _USUAL)
        extra = config.get("extra_config") or {}
        # The tensors show which modules are dense, so their entries are not needed.
        self._extra = {
            key: entry for key, entry in extra.items() if entry.get("bits") not in _DENSE
        }
        self._dense = extra.keys() - self._extra.keys()
        for entry in (config, *self._extra.values()):
            if (kind := entry.get("data_type") or "int") != "int" or packing not in _PACKINGS:
                raise InputError(
                    f"quantization_config has {kind} weights in the packing_format {packing}, but "
                    f"only integers in {', '.join(_PACKINGS)} are read; {REQUANTIZE}"
                )
        for key in _ROTATIONS:
            if config.get(key):
                raise InputError(
                    f"quantization_config has a {key}, which is not read; {REQUANTIZE}"
                )
        self._kind, self._format = _PACKINGS[packing]
        self._settings = _DEFAULTS | _stated(config)
        self._patterns = list[str]()
        self._decoder = self._layout(_DEFAULTS)

    @property
    def encoding(self) -> str:
        return self._decoder.encoding

    def marks_module(self, leaf: str, header: Header) -> bool:
        return self._decoder.marks_module(leaf, header)

    def read(self, headers: Headers) -> dict[str, StoredModule]:
        self._patterns = [key for key in self._extra if f"{key}.qweight" not in headers]
        return super().read(headers)

    def read_module(self, name: str, headers: Headers) -> StoredModule:
        layout = self._layout(self._settings | _stated(self._exception(name)))
        return layout.read_module(name, headers)

    def expect(self, name: str, rows: int, columns: int) -> StoredModule | None:
        layout = self._layout(self._settings | _stated(self._exception(name)))
        return None if name in self._dense else layout.expect(name, rows, columns)

    def decode(self, module: StoredModule, leaf: str, tensor: "torch.Tensor") -> "torch.Tensor":
        return self._decoder.decode(module, leaf, tensor)

    def _layout(self, settings: Mapping[str, Any]) -> Layout:
        return self._kind({**settings, "format": self._format})

    def _exception(self, name: str) -> Mapping[str, Any]:
        """As in AutoRound, a key that names no module is a pattern for any part of a name."""
        if name in self._extra:
            return self._extra[name]
        for pattern in self._patterns:
            with contextlib.suppress(re.error):
                if re.search(pattern, name):
                    return self._extra[pattern]
        return {}


def _stated(config: Mapping[str, Any]) -> dict[str, Any]:
    return {key: config[key] for key in _DEFAULTS if config.get(key) is not None}
