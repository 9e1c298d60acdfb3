"""Decide which matrices of a dense checkpoint are compressed, and to which scheme."""

import fnmatch
import math
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from vllm_ext_ascend.constants import GROUP_SIZE, METHOD
from vllm_ext_ascend.errors import InputError
from vllm_ext_ascend.quantizer.experts import Matrix
from vllm_ext_ascend.quantizer.family import Family
from vllm_ext_ascend.quantizer.recipe import Recipe
from vllm_ext_ascend.quantizer.source import Source
from vllm_ext_ascend.weights.scheme import FP8, Scheme

# vLLM multiplies these at once, so they share a scheme.
FUSED = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj", "query", "key", "value"),
    "gate_up_proj": ("gate_proj", "up_proj", "w1", "w3"),
    "fused_qkv_a_proj": ("q_a_proj", "kv_a_proj_with_mqa"),
    "in_proj_qkvz": ("in_proj_qkv", "in_proj_z"),
    "in_proj_ba": ("in_proj_b", "in_proj_a"),
}
_FUSED_INTO = {part: whole for whole, parts in FUSED.items() for part in parts}
# Linear layers that vLLM reads as dense.
_DENSE = re.compile(
    r"""
      (^|\.) (router | experts | altup) (\.|$) | (^|\.) (gate | shared_expert_gate) (\.wg)? $
    | \.kv_b_proj $ | \.indexer\.(wk | .*weights_proj) $      # latent and sparse attention
    """,
    re.VERBOSE,
)
# Without a model class, names must tell what is no linear layer of the backbone.
_NO_LINEAR = re.compile(
    r"""
      (^|\.) mtp\w* (\.|$) | (^|\.) \w*norm\w* $
    | (^|\.) (lm_head | score | classifier | pooler) (\.|$) | ^(output | head) $   # heads
    | (^|\.) (\w*(embed|_emb)\w* | wte | wpe | shared | relative_attention_bias) $  # tables
    """,
    re.VERBOSE,
)
_FP8 = re.compile("self_attn|linear_attn|down_proj")
# The delta net's gates: a few rows, which stock kernels refuse.
_GATES = re.compile(r"\.(in_proj_(a|b|ba)|linear_attn\.[ab]_proj)$")
_TOWER = re.compile(r"(^|\.)\w*(vision|visual|audio|projector)\w*\.")


@dataclass(frozen=True)
class Target:
    """What a matrix becomes. With `one_scale` its rows share a scale."""

    scheme: Scheme
    dtype: torch.dtype
    one_scale: bool = False


def plan(source: Source, recipe: Recipe) -> dict[Matrix, Target]:
    units: dict[str, list[Matrix]] = defaultdict(list)
    for matrix in source.matrices:
        parent, _, leaf = matrix.module.rpartition(".")
        expert = matrix.expert
        units[expert[0] if expert else f"{parent}.{_FUSED_INTO.get(leaf, leaf)}"].append(matrix)
    kept = _kept(source.matrices, recipe.keep)
    choose = _fp8_int4 if recipe.scheme == METHOD else _standard
    targets: dict[Matrix, Target] = {}
    for unit in units.values():
        if kept.isdisjoint(unit) and (target := choose(source, unit, recipe)):
            targets |= dict.fromkeys(unit, target)
    if not targets:
        raise InputError("the checkpoint has no linear layer or embedding left to quantize")
    if recipe.group_size and not any(target.scheme.group for target in targets.values()):
        widths = ", ".join(map(str, sorted({matrix.columns for matrix in targets})))
        raise InputError(
            f"--group-size {recipe.group_size} fits no layer (their widths are {widths}); drop it"
        )
    return targets


def _kept(matrices: Sequence[Matrix], patterns: Sequence[str]) -> set[Matrix]:
    kept: set[Matrix] = set()
    for pattern in patterns:
        match = re.compile(fnmatch.translate(f"*{pattern.removesuffix('.weight')}*")).match
        matches = [
            m for m in matrices if match(m.module) or match(m.tensor.removesuffix(".weight"))
        ]
        if not matches:
            raise InputError(f"--keep {pattern} matches no matrix; give part of a module's name")
        kept.update(matches)
    return kept


def _standard(source: Source, unit: Sequence[Matrix], recipe: Recipe) -> Target | None:
    first = unit[0]
    if not first.expert and (_GATES.search(first.module) or not _is_linear(source, first, False)):
        return None
    width = math.gcd(*(matrix.columns for matrix in unit))
    group = next((size for size in recipe.groups if width % size == 0), None)
    if recipe.scheme != "w8a8" and width % 4:  # vLLM reads whole words of four codes.
        return None
    bits = 4 if group and recipe.scheme == "w4a16" else 8
    return Target(Scheme(bits, group), source.dtype(first.tensor))


def _fp8_int4(source: Source, unit: Sequence[Matrix], recipe: Recipe) -> Target | None:
    first = unit[0]
    if first.module.rpartition(".")[2] == "embed_tokens" and not _in_drafter(source, first):
        return Target(FP8, torch.bfloat16)
    if not _is_linear(source, first, True):
        return None
    if _FP8.search(first.module) or first.columns % GROUP_SIZE:
        return Target(FP8, torch.bfloat16, one_scale=True)
    return Target(Scheme(4, GROUP_SIZE), torch.bfloat16)


def _in_drafter(source: Source, matrix: Matrix) -> bool:
    if source.family:
        return source.family.locate(matrix.tensor)[0] is None
    # DeepSeek and GLM store their MTP block as one more layer than the config counts.
    index = re.match(r"model\.(?:language_model\.)?layers\.(\d+)\.", matrix.module)
    layers = source.text.get("num_hidden_layers", math.inf)
    return "mtp" in matrix.module or bool(index and int(index[1]) >= layers)


def _is_linear(source: Source, matrix: Matrix, towers: bool) -> bool:
    """Tell a linear layer that vLLM can build quantized."""
    parent = matrix.module.rpartition(".")[0]
    mamba = all(f"{parent}.{leaf}.weight" in source.headers for leaf in ("x_proj", "dt_proj"))
    if mamba or _DENSE.search(matrix.module) or _in_drafter(source, matrix):
        return False
    if (family := source.family) is None:
        return not _NO_LINEAR.search(matrix.module) and (towers or not _TOWER.search(matrix.module))
    path = (family.locate(matrix.tensor)[0] or "").removesuffix(".weight")
    if not isinstance(family.modules.get(path), torch.nn.Linear) or _DENSE.search(path):
        return False
    if family.in_language_model(path):
        return family.in_a_layer(path)
    return towers and _in_quantizable_tower(family, path)


def _in_quantizable_tower(family: Family, path: str) -> bool:
    """vLLM builds most towers and projectors dense, whatever the checkpoint holds."""
    where, tower = family.part_of(path)
    config = tower.config
    if where.endswith("visual") and config.model_type.startswith("qwen"):
        return True
    if config.model_type == "siglip_vision_model" and ".mlp." in path:
        return (
            family.in_a_layer(path)
            and math.gcd(config.hidden_size, config.intermediate_size, 64) == 64
        )
    known = ("siglip_vision_model", "clip_vision_model", "pixtral")
    return config.model_type in known and family.in_a_layer(path)
