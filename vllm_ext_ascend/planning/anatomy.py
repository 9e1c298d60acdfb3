"""A checkpoint's tensors, gathered into the layers that vLLM would build for them."""

import enum
import math
import re
from collections import defaultdict
from collections.abc import Container, Sequence
from dataclasses import dataclass, field

from vllm_ext_ascend.files import mistral
from vllm_ext_ascend.files.shards import FLOATS, Header
from vllm_ext_ascend.planning import roles
from vllm_ext_ascend.planning.stored import Stored
from vllm_ext_ascend.weights.layout import Role, StoredModule

# Transformers stores these models' matrices with the inputs first.
_TRANSPOSED = ("gpt2",)
_EXPERT = re.compile(r"(.*\.experts)\.\d+(\..*)")
_STACKED = re.compile(r"experts\.(gate_up|up|down)_proj$|moe\.(in|out)put_linear\.weight$")
_NOT_HELD = re.compile(r"\.(inv_freq|(cos|sin)_cached|position_ids|attn\.(masked_)?bias)$")
_NGRAMS = re.compile(r"(.*\.ngram_embedding)(\.shard_\d+)?\.weight")
# Held in 32 bits: Mamba's decay, hyper-connections, and DeepSeek-V4's own small tables.
_WIDE = re.compile(r"\.(A_log|ape|tid2eid)$|(^|\.)hc_(attn|ffn|head)|_hc\.")
_NUMBER = re.compile(r"\.(\d+)\.")
_LLAMA_4_PERMUTES = ("weight", "weight_packed", "weight_scale")


class Kind(enum.Enum):
    TABLE = "embedding"
    NGRAMS = "n-gram table"
    HEAD = "output layer"
    LINEAR = "linear"
    EXPERTS = "routed experts"
    OTHER = "other"  # Norms, biases, routers, and whatever else is held as it is stored.


@dataclass
class Layer:
    """`parts` are the rows of each module that it fuses, for one of its `count` experts.

    `module` is one of those, if they are quantized in a layout that this plugin reads. `item` is
    the bytes of an element that is no plain float, which another loader holds as it is stored.
    """

    name: str
    kind: Kind
    columns: int
    parts: dict[str, int] = field(default_factory=dict)
    count: int = 1
    module: StoredModule | None = None
    item: float | None = None
    mixed: bool = False  # Whether the plugin decodes its modules, as no layer can hold them.
    built_dense: bool = False  # Whether vLLM's model takes it only in 16 bits.
    in_drafter: bool = False
    in_tower: bool = False

    @property
    def rows(self) -> int:
        return sum(self.parts.values())

    @property
    def leaf(self) -> str:
        return roles.leaf_of(self.name)

    @property
    def parent(self) -> str:
        return self.name.rpartition(".")[0]

    @property
    def number(self) -> int | None:
        """The decoder layer in which it lies."""
        match = None if self.in_tower else _NUMBER.search(f".{self.name}")
        return int(match[1]) if match else None


def layers_of(stored: Stored) -> list[Layer]:
    layers: dict[str, Layer] = {}
    counts: dict[tuple[str, str], int] = defaultdict(int)

    def add(
        path: str,
        kind: Kind,
        shape: tuple[int, int],
        count: int = 1,
        module: StoredModule | None = None,
        item: float | None = None,
    ) -> None:
        if match := _EXPERT.fullmatch(path):
            path, kind = match[1] + match[2], Kind.EXPERTS
        path = mistral.usual_module(path)
        name, part = roles.fused_name(path), roles.leaf_of(path)
        if (layer := layers.get(name)) is None:
            layer = layers[name] = Layer(name, kind, shape[1], module=module, item=item)
            layer.in_drafter, layer.in_tower = stored.in_drafter(name), _in_tower(name)
        layer.mixed |= (layer.module and layer.module.scheme) != (module and module.scheme)
        layer.parts[part] = shape[0]
        counts[name, part] += count
        layer.count = counts[name, part]

    modules, tensors = stored.contents
    for name, module in modules.items():
        add(name, _kind_of(name), (module.rows, module.columns), module=module)
    for name, header in tensors.items():
        if _NOT_HELD.search(name):
            continue
        base, shape, item = name.removesuffix(".weight"), header.shape, _item(header)
        if table := _NGRAMS.fullmatch(name):  # Its shards are its parts.
            layer = Layer(table[1], Kind.NGRAMS, shape[1], item=item)
            layers.setdefault(table[1], layer).parts[name] = shape[0]
        elif len(shape) == 3 and _STACKED.search(name):
            down = "down" in roles.leaf_of(base) or "output" in roles.leaf_of(base)
            # Some families store the inputs first.
            turned = shape[1 if down else 2] != stored.value("hidden_size")
            rows, columns = shape[:0:-1] if turned else shape[1:]
            count = min(shape[0], stored.experts or shape[0])
            add(base, Kind.EXPERTS, (rows, columns), count, item=item)
        elif len(shape) == 2 and base != name:
            kind = _kind_of(base)
            turned = kind is Kind.LINEAR and stored.model_type in _TRANSPOSED
            add(base, kind, (shape[turned], shape[not turned]), item=item)
        else:
            kind = Kind.EXPERTS if ".experts." in name and len(shape) > 1 else Kind.OTHER
            kind = Kind.EXPERTS if roles.is_expert(name) else kind  # One expert's bias.
            first = shape[0] if shape else 1
            size = (first, math.prod(shape[1:]))
            item = 4 if _WIDE.search(name) else item
            add(name, kind, size, item=item or (2 if kind is Kind.EXPERTS else None))
    for layer in layers.values() if stored.value("attention_k_eq_v") else ():
        if "k_proj" in layer.parts:  # vLLM holds the keys' matrix again, for the values.
            layer.parts.setdefault("v_proj", layer.parts["k_proj"])
    for layer in layers.values():
        layer.built_dense = _is_built_dense(layer, layers, stored.model_type)
        if layer.module:
            reordered = layer.kind is Kind.EXPERTS and layer.module.reordered
            layer.mixed |= reordered or needs_dense_tensors(stored.model_type, [layer.module])
    return [layer for layer in layers.values() if _is_held(layer, stored)]


def _is_built_dense(layer: Layer, names: Container[str], model_type: str) -> bool:
    """vLLM gives no quantization config to its first Mamba, most towers, and parts of indexers."""
    glm = model_type.startswith("glm5_next")
    if layer.in_tower:
        return not layer.module and (glm or "visual" not in layer.name)
    if glm and f"{layer.parent}.b_proj" in names:  # Its delta attention.
        return layer.leaf != "o_proj"
    mamba = all(f"{layer.parent}.{leaf}" in names for leaf in ("x_proj", "dt_proj"))
    latent = layer.leaf.startswith("routed_expert_")  # Around Kimi-K3's experts.
    return mamba or latent or layer.name.endswith((".indexer.wk", ".indexer.weights_proj"))


def needs_dense_tensors(model_type: str, parts: Sequence[StoredModule]) -> bool:
    """Llama 4's loader permutes the rows of queries and keys, but only under some names."""
    if model_type != "llama4_text" or roles.leaf_of(roles.fused_name(parts[0].name)) != "qkv_proj":
        return False
    by_row = (Role.CODES, Role.SCALES, Role.ZEROS)
    return any(
        1 < part.block_rows < part.rows or (role in by_row and leaf not in _LLAMA_4_PERMUTES)
        for part in parts
        for leaf, role in part.leaves.items()
    )


def _kind_of(name: str) -> Kind:
    if roles.HEAD.search(name):
        return Kind.HEAD
    if roles.TABLE.search(name):
        return Kind.TABLE
    return Kind.LINEAR if roles.is_linear(name) else Kind.OTHER


def _in_tower(name: str) -> bool:
    return bool(roles.TOWER.search(name))


def _item(header: Header) -> float | None:
    return None if header.dtype in FLOATS else header.bits / 8


def _is_held(layer: Layer, stored: Stored) -> bool:
    """A tied output layer is the table, and a drafter shares both with its target."""
    if layer.in_drafter and (layer.kind is Kind.HEAD or layer.name.endswith("shared_head.head")):
        return False
    if layer.in_drafter and layer.kind is Kind.TABLE:
        return stored.model_type == "longcat_flash"
    tied = stored.config.get("tie_word_embeddings", stored.text.get("tie_word_embeddings"))
    return not (layer.kind is Kind.HEAD and tied)
