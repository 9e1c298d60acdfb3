"""GPTQ's layout, versions 1 and 2: unsigned codes, packed along the columns."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from vllm_ext_ascend.errors import InputError
from vllm_ext_ascend.files.shards import FLOATS, Header
from vllm_ext_ascend.weights.layout import (
    REQUANTIZE,
    Headers,
    Layout,
    Role,
    StoredModule,
    check_scheme,
    column_order,
    expected_integers,
    fitted_scheme,
    need,
)

if TYPE_CHECKING:
    import torch


class Gptq(Layout):
    method = "gptq"
    stock_names = ("gptq", "auto_gptq", "gptq_marlin")
    pads_biases = True
    output_dim = 1

    def __init__(self, config: Mapping[str, Any]) -> None:
        stored = str(config.get("checkpoint_format") or config.get("format") or "gptq").lower()
        stored = "marlin" if config.get("is_marlin_format") else stored
        if stored not in ("gptq", "gptq_v2"):
            raise InputError(
                f"quantization_config has the checkpoint_format {stored}, but only gptq and "
                f"gptq_v2 are read; {REQUANTIZE}"
            )
        self._zeros_less_one = stored == "gptq"
        self._config = {"group_size": -1, "sym": True, "desc_act": False, **config}
        # `dynamic` changes the settings of the modules that a pattern matches.
        self._exceptions = {
            pattern.removeprefix("+:"): self._config | changes
            for pattern, changes in (config.get("dynamic") or {}).items()
            if not pattern.startswith("-:")
        }
        for settings in (self._config, *self._exceptions.values()):
            check_scheme("quantization_config", settings.get("bits"), _group(settings))

    @property
    def encoding(self) -> str:
        return "gptq" if self._zeros_less_one else "gptq_v2"

    def marks_module(self, leaf: str, header: Header) -> bool:
        return leaf in ("qweight", "qzeros", "g_idx")

    def read_module(self, name: str, headers: Headers) -> StoredModule:
        settings = self._settings(name)
        bits, group = settings["bits"], _group(settings)
        words, rows = need(headers, f"{name}.qweight", ["I32"]).shape
        columns = words * 32 // bits
        groups = -(-columns // (group or columns))
        why = f"an int{bits} matrix of {rows} × {columns} in groups of {group or columns}"
        scales = need(headers, f"{name}.scales", FLOATS, (groups, rows), why=why)
        scheme = fitted_scheme(name, bits, group, not settings["sym"], columns)
        need(headers, f"{name}.qzeros", ["I32"], (groups, -(-rows * bits // 32)), why=why)
        leaves = {"qweight": Role.CODES, "scales": Role.SCALES}
        leaves["qzeros"] = Role.ZEROS if scheme.zero_points else Role.NONE
        reordered = settings["desc_act"] and scheme.group
        if reordered or f"{name}.g_idx" in headers:
            need(headers, f"{name}.g_idx", ["I32", "I64"], (columns,), why=why)
            leaves["g_idx"] = Role.ORDER if reordered else Role.NONE
        bias = f"{name}.bias" in headers
        return StoredModule(name, scheme, rows, columns, scales.dtype, bias, leaves, group)

    def expect(self, name: str, rows: int, columns: int) -> StoredModule | None:
        patterns = self._config.get("dynamic") or ()
        if any(each.startswith("-:") and re.match(each[2:], name) for each in patterns):
            return None
        settings = self._settings(name)
        form = settings["bits"], _group(settings), not settings["sym"]
        module = expected_integers(name, rows, columns, *form)
        if module and module.scheme.group and settings["desc_act"]:
            return replace(module, leaves={**module.leaves, "g_idx": Role.ORDER})
        return module

    def _settings(self, name: str) -> Mapping[str, Any]:
        matches = (found for pattern, found in self._exceptions.items() if re.match(pattern, name))
        return next(matches, self._config)

    def decode(self, module: StoredModule, leaf: str, tensor: "torch.Tensor") -> "torch.Tensor":
        from vllm_ext_ascend.weights.packing import codes_of_words, values_of_words

        bits = module.scheme.bits
        if leaf == "qweight":
            return codes_of_words(tensor.T, bits)
        if leaf == "scales":
            return tensor.T
        if leaf == "g_idx":
            return column_order(module, leaf, tensor)
        zeros = values_of_words(tensor, bits).T[: module.rows]
        if self._zeros_less_one:  # A zero point of 0 has wrapped round to the top code.
            half = 2 ** (bits - 1)
            zeros = ((zeros.int() + 1 + half) % (2 * half) - half).char()
        if not module.scheme.zero_points and zeros.any():
            raise InputError(
                f"{module.name}.qzeros holds zero points, but quantization_config says that it is "
                "symmetric; correct its sym or its checkpoint_format"
            )
        return zeros


def _group(settings: Mapping[str, Any]) -> int | None:
    return None if settings["group_size"] == -1 else settings["group_size"]
