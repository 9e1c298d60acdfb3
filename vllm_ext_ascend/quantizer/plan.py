"""Decide which matrices of a dense checkpoint are compressed, and to which scheme."""

import fnmatch
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch

from vllm_ext_ascend.constants import GROUP_SIZE, METHOD
from vllm_ext_ascend.errors import InputError
from vllm_ext_ascend.planning.roles import READ_AS_DENSE, ROW_PARALLEL, TOWER, fused_name
from vllm_ext_ascend.quantizer.experts import Matrix
from vllm_ext_ascend.quantizer.family import Family
from vllm_ext_ascend.quantizer.recipe import Recipe
from vllm_ext_ascend.quantizer.source import Source
from vllm_ext_ascend.weights.scheme import FP8, INT8, W4A8, W8A8, Scheme, stored_rotation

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


@dataclass(frozen=True)
class Target:
    """What a matrix becomes. With `one_scale` its rows share a scale."""

    scheme: Scheme
    dtype: torch.dtype
    one_scale: bool = False


Unit = tuple[Matrix, ...]
Plan = dict[Matrix, Target]


def units_of(matrices: Iterable[Matrix]) -> list[Unit]:
    """Group the matrices that must be alike: fused projections, and one layer's experts."""
    units: dict[str, list[Matrix]] = defaultdict(list)
    for matrix in matrices:
        expert = matrix.expert
        units[expert[0] if expert else fused_name(matrix.module)].append(matrix)
    return list(map(tuple, units.values()))


def plan(source: Source, recipe: Recipe) -> Plan:
    targets: Plan = {}
    for unit in _free_units(source, recipe):
        if recipe.scheme != METHOD:
            table = _int8_table(source, unit[0]) if recipe.int8_embedding else {}
            targets |= table or _standard(source, unit, recipe)
        elif target := _fp8_int4(source, unit):
            targets |= dict.fromkeys(unit, target)
    if not targets:
        raise InputError("the checkpoint has no linear layer or embedding left to quantize")
    if recipe.group_size and not any(target.scheme.group for target in targets.values()):
        widths = ", ".join(map(str, sorted({matrix.columns for matrix in targets})))
        raise InputError(
            f"--group-size {recipe.group_size} fits no layer (their widths are {widths}); drop it"
        )
    return targets


def choices(source: Source, recipe: Recipe) -> dict[Unit, list[Plan]]:
    """Return what a budget may do with each unit, from the smallest to leaving it dense."""
    least, found = plan(source, recipe), {}
    for unit in _free_units(source, recipe):
        first = unit[0]
        if first in least:
            plans = [{matrix: least[matrix] for matrix in unit}]
            if least[first].scheme.bits == 4:
                plans.append({matrix: _in_8_bits(least[matrix]) for matrix in unit})
            found[unit] = [*plans, {}]
        elif table := _int8_table(source, first):
            found[unit] = [table, {}]
    return found


def _int8_table(source: Source, matrix: Matrix) -> Plan:
    wanted = matrix.is_table and not _in_drafter(source, matrix)
    return {matrix: Target(INT8, source.dtype(matrix.tensor))} if wanted else {}


def _in_8_bits(target: Target) -> Target:
    return replace(target, scheme=replace(target.scheme, bits=8, group=None))


def _free_units(source: Source, recipe: Recipe) -> Iterator[Unit]:
    return filter(_kept(source.matrices, recipe.keep).isdisjoint, units_of(source.matrices))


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


def _standard(source: Source, unit: Unit, recipe: Recipe) -> Plan:
    first = unit[0]
    if not first.expert and (_GATES.search(first.module) or not _is_linear(source, first, False)):
        return {}
    width, dtype = math.gcd(*(matrix.columns for matrix in unit)), source.dtype(first.tensor)
    if recipe.scheme == "w8a8":
        return dict.fromkeys(unit, Target(W8A8, dtype))
    if width % 4:  # vLLM reads whole words of four codes.
        return {}
    if recipe.scheme == "w4a8" and not width % 16:
        # Ascend's operator takes int4 in multiples of 64 columns.
        scheme = W8A8 if width % 64 else W4A8
        return {matrix: Target(_with_rotation(scheme, matrix, unit), dtype) for matrix in unit}
    group = next((size for size in recipe.groups if width % size == 0), None)
    bits = 4 if group and recipe.scheme == "w4a16" else 8
    return dict.fromkeys(unit, Target(Scheme(bits, group), dtype))


def _with_rotation(scheme: Scheme, matrix: Matrix, unit: Unit) -> Scheme:
    if matrix.module.rpartition(".")[2] in ROW_PARALLEL:
        return stored_rotation(scheme, matrix.rows, matrix.columns, divided=True)
    rows = 2 * matrix.rows if matrix.expert else sum(part.rows for part in unit)
    return stored_rotation(scheme, rows, matrix.columns)


def _fp8_int4(source: Source, unit: Unit) -> Target | None:
    first = unit[0]
    if first.is_table and not _in_drafter(source, first):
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
    if mamba or READ_AS_DENSE.search(matrix.module) or _in_drafter(source, matrix):
        return False
    if (family := source.family) is None:
        return not _NO_LINEAR.search(matrix.module) and (towers or not TOWER.search(matrix.module))
    path = (family.locate(matrix.tensor)[0] or "").removesuffix(".weight")
    if not isinstance(family.modules.get(path), torch.nn.Linear) or READ_AS_DENSE.search(path):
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
