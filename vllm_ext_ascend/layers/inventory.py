"""Find the checkpoint's quantized modules for one of vLLM's layers, which may fuse several."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from vllm_ext_ascend.errors import InputError
from vllm_ext_ascend.files import mistral
from vllm_ext_ascend.files.loading import RESTORE, require_all
from vllm_ext_ascend.planning.roles import ROW_PARALLEL
from vllm_ext_ascend.weights.awq import is_activation_scale
from vllm_ext_ascend.weights.layout import Headers, Layout, Role, StoredModule
from vllm_ext_ascend.weights.ngram_tables import fp8_tables, without_tables
from vllm_ext_ascend.weights.stacks import Stacks

# For model classes that fuse these without declaring it.
_USUAL_FUSIONS = {
    "qkv_proj": ["q_proj", "k_proj", "v_proj"],
    "gate_up_proj": ["gate_proj", "up_proj"],
    "fused_qkv_a_proj": ["q_a_proj", "kv_a_proj_with_mqa"],
}
Fusions = Mapping[str, Sequence[str]]
_EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.(\w+)\.\w+")
_MTP_LAYER = re.compile(r"^(?:.*\.)?mtp\.layers\.(\d+)")


class Inventory:
    """Keys end in `.weight`, since vLLM's mappers rename tensors and not modules."""

    def __init__(self, layout: Layout | None, headers: Headers) -> None:
        self.headers, self.stacks = headers, Stacks(headers)
        headers = self.stacks.headers
        self.fp8_tables = fp8_tables(headers)
        self.modules = layout.read(without_tables(headers)) if layout else {}
        self._by_name = {
            f"{alias}.weight": module
            for name, module in self.modules.items()
            for alias in (name, mistral.usual_module(name))
        }
        self.divided = {
            name.removesuffix(".scales"): header.shape[0]
            for name, header in headers.items()
            if is_activation_scale(name) and len(header.shape) == 1
        }
        # The modules for which a layer was sought, but which no layer can hold as they are.
        self.unheld: dict[str, StoredModule] = {}
        self._weights = {name.removesuffix(".weight") for name in headers if name[-7:] == ".weight"}
        # For each layer of experts, dense ones too: its name, and its experts' projections.
        found: defaultdict[str, set[tuple[int, str]]] = defaultdict(set)
        for match in filter(None, map(_EXPERT.fullmatch, headers)):
            found[match[1]].add((int(match[2]), match[3]))
        self._experts = {f"{name}.0.weight": (name, found[name]) for name in found}

    def rename(self, mapper: Any) -> None:
        """Earlier names stay valid, since nested models and drafters each bring a mapper."""
        self._by_name |= mapper.apply_dict(self._by_name)
        self._experts |= mapper.apply_dict(self._experts)

    def renumber_drafter(self, layers: int) -> None:
        """Qwen4Exp's MTP layers count from 0 in a checkpoint, and from `layers` in vLLM."""

        def moved(name: str) -> str:
            return _MTP_LAYER.sub(lambda found: f"mtp.layers.{layers + int(found[1])}", name)

        self._by_name = {moved(name): each for name, each in self._by_name.items()} | self._by_name
        self._experts = {moved(name): each for name, each in self._experts.items()} | self._experts

    def find(self, name: str) -> StoredModule | None:
        return _look_up(self._by_name, f"{name}.weight")

    def named_parts(self, name: str, fusions: Fusions) -> dict[str, StoredModule | None]:
        if whole := self.find(name):
            return {name: whole}
        parent, dot, leaf = name.rpartition(".")
        # GLM-5.3 inherits a list in which `gate_up_proj` is its own only part.
        declared = [part for part in fusions.get(leaf, ()) if part != leaf]
        names = [parent + dot + part for part in declared or _USUAL_FUSIONS.get(leaf, [])]
        return {name: self.find(name) for name in names}

    def find_parts(self, name: str, fusions: Fusions, keys_are_values: bool) -> list[StoredModule]:
        parts, parent = self.named_parts(name, fusions), name.rpartition(".")[0]
        if keys_are_values and (keys := parts.get(f"{parent}.k_proj")):
            values = keys.name.removesuffix("k_proj") + "v_proj"
            if values not in self._weights:
                parts[f"{parent}.v_proj"] = parts[f"{parent}.v_proj"] or keys
        present = [part for part in parts.values() if part]
        if _alike(parts.values()):
            return present
        for other in (name for name, part in parts.items() if not part) if present else ():
            stored = f"{present[0].name.rpartition('.')[0]}.{other.rpartition('.')[2]}"
            if stored not in self._weights and present[0].name.endswith("_proj"):
                raise InputError(f"{stored}.{present[0].leaf(Role.CODES)} is missing; {RESTORE}")
        return []

    def find_experts(self, name: str, count: int) -> dict[str, StoredModule]:
        """Return the first expert's projections, if kernels can hold all experts like it."""
        found = _look_up(self._experts, f"{name}.0.weight") or self._sole_experts(block_of(name))
        stored, present = found or ("", set())
        modules: dict[str, list[StoredModule | None]] = {}
        for projection in sorted({projection for _, projection in present}):
            names = {f"{stored}.{expert}.{projection}": expert for expert in range(count)}
            there = {name for name, expert in names.items() if (expert, projection) in present}
            require_all(names, there)
            modules[projection] = [*map(self.modules.get, names)]
        first = {projection: each[0] for projection, each in modules.items() if each[0]}
        ups = (each[0] for projection, each in modules.items() if projection not in ROW_PARALLEL)
        reordered = any(module.reordered for module in first.values())
        if all(map(_alike, (*modules.values(), ups))) and not reordered:
            return first
        self.unheld |= {part.name: part for each in modules.values() for part in each if part}
        return {}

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


def same_layer(one: str, other: str) -> bool:
    """vLLM may keep a stack of layers under another parent than the checkpoint does."""
    first, second = (block_of(name).split(".")[-2:] for name in (one, other))
    return first == second != [""]


def _look_up(table: Mapping[str, Any], name: str) -> Any:
    # vLLM names a draft model's layers apart. A checkpoint of the bare backbone lacks `model.`.
    name = name.removeprefix("draft_model.")
    names: tuple[str, ...] = (name, name.removeprefix("model."), name.removeprefix("transformer."))
    names += (name.removeprefix("language_model."),)  # Mistral's own format lacks that.
    names += (name.replace("model.", "model.language_model.", 1),)  # A drafter has no tower.
    return next(filter(None, map(table.get, names)), None)


def _alike(modules: Iterable[StoredModule | None]) -> bool:
    """Whether one layer can hold them all. None is a dense one."""
    found = list(modules)
    return all(part and found[0] and part.fuses_with(found[0]) for part in found)
