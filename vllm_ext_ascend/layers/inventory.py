"""Find the checkpoint's quantized modules for one of vLLM's layers, which may fuse several."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from vllm_ext_ascend.errors import InputError
from vllm_ext_ascend.files.loading import require_all
from vllm_ext_ascend.weights.layout import Headers, Layout, StoredModule

# For model classes that fuse these without declaring it.
_USUAL_FUSIONS = {
    "qkv_proj": ["q_proj", "k_proj", "v_proj"],
    "gate_up_proj": ["gate_proj", "up_proj"],
    "fused_qkv_a_proj": ["q_a_proj", "kv_a_proj_with_mqa"],
}
Fusions = Mapping[str, Sequence[str]]
_EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.(\w+)\.\w+")


class Inventory:
    """Keys end in `.weight`, since vLLM's mappers rename tensors and not modules."""

    def __init__(self, layout: Layout | None, headers: Headers) -> None:
        self.headers = headers
        self.modules = layout.read(headers) if layout else {}
        self._dense_values = {name for name in headers if name.endswith(".v_proj.weight")}
        self._by_name = {f"{name}.weight": module for name, module in self.modules.items()}
        # For each layer of experts, dense ones too: its name, and its experts' projections.
        found: defaultdict[str, set[tuple[int, str]]] = defaultdict(set)
        for match in filter(None, map(_EXPERT.fullmatch, headers)):
            found[match[1]].add((int(match[2]), match[3]))
        self._experts = {f"{name}.0.weight": (name, found[name]) for name in found}

    def rename(self, mapper: Any) -> None:
        """Earlier names stay valid, since nested models and drafters each bring a mapper."""
        self._by_name |= mapper.apply_dict(self._by_name)
        self._experts |= mapper.apply_dict(self._experts)

    def find(self, name: str) -> StoredModule | None:
        return _look_up(self._by_name, f"{name}.weight")

    def named_parts(self, name: str, fusions: Fusions) -> dict[str, StoredModule | None]:
        if whole := self.find(name):
            return {name: whole}
        parent, dot, leaf = name.rpartition(".")
        names = [parent + dot + part for part in {**_USUAL_FUSIONS, **fusions}.get(leaf, ())]
        return {name: self.find(name) for name in names}

    def find_parts(self, name: str, fusions: Fusions, keys_are_values: bool) -> list[StoredModule]:
        parts, parent = self.named_parts(name, fusions), name.rpartition(".")[0]
        if keys_are_values and (keys := parts.get(f"{parent}.k_proj")):
            values = keys.name.removesuffix("k_proj") + "v_proj.weight"
            if values not in self._dense_values:
                parts[f"{parent}.v_proj"] = parts[f"{parent}.v_proj"] or keys
        return _alike(parts)

    def find_experts(self, name: str, count: int) -> dict[str, StoredModule]:
        """Return the first expert's projections, having checked that all experts match it."""
        found = _look_up(self._experts, f"{name}.0.weight") or self._sole_experts(block_of(name))
        stored, present = found or ("", set())
        first = {}
        for projection in sorted({projection for _, projection in present}):
            names = {f"{stored}.{expert}.{projection}": expert for expert in range(count)}
            there = {name for name, expert in names.items() if (expert, projection) in present}
            require_all(names, there)
            if parts := _alike({name: self.modules.get(name) for name in names}):
                first[projection] = parts[0]
        return first

    def _sole_experts(self, block: str) -> Any:
        """Loaders rename experts within their layer, which has only one set of them."""
        by_block: defaultdict[str, dict[str, Any]] = defaultdict(dict)
        for name, found in self._experts.items():
            by_block[block_of(name)][found[0]] = found
        sets = list((_look_up(by_block, block) or {}).values())
        return sets[0] if len(sets) == 1 else None


def block_of(name: str) -> str:
    """Return the numbered layer in which a name lies, such as `model.layers.3`, or else ""."""
    match = re.match(r".*?\.\d+(?=\.)", name)
    return match[0] if match else ""


def _look_up(table: Mapping[str, Any], name: str) -> Any:
    # vLLM names a draft model's layers apart. A checkpoint of the bare backbone lacks `model.`.
    name = name.removeprefix("draft_model.")
    names = (name, name.removeprefix("model."), name.removeprefix("transformer."))
    return next(filter(None, map(table.get, names)), None)


def _alike(found: Mapping[str, StoredModule | None]) -> list[StoredModule]:
    """Return modules that share one layer: all of them, or none if all are dense."""
    parts = [part for part in found.values() if part]
    for name, part in found.items() if parts else ():
        if part is None or not part.fuses_with(parts[0]):
            leaf = str(parts[0]).rpartition(".")[2]
            raise InputError(
                f"{name}.{leaf} is missing or is not {parts[0].scheme} like {parts[0]}, with "
                "which vLLM fuses it; quantize both alike, or keep both dense"
            )
    return parts
