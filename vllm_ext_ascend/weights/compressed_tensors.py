"""The layouts of compressed-tensors: int4 and int8, FP8, NVFP4 and MXFP4."""

import contextlib
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

from vllm_ext_ascend.errors import InputError
from vllm_ext_ascend.files.shards import FLOATS, Header
from vllm_ext_ascend.weights import floats
from vllm_ext_ascend.weights.layout import (
    REDO,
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
    unused,
)
from vllm_ext_ascend.weights.scheme import STORED_ROTATIONS, Inputs

if TYPE_CHECKING:
    import torch

# The library refuses a key that it does not know among a group's `weights`, and shows its value.
# This one therefore stops an engine that would ignore a rotation or a table's scales.
REQUIRES = {"requires": "the vllm-ext-ascend plugin"}
# A key of `quantization_config`: the chips on which its layers are held as rotated int8.
INT8_ON = "ext_ascend_int8_on"
# Another: its layers' inputs were rescaled, so that an adapter for the original does not fit.
SMOOTHED = "ext_ascend_smoothed"


def needs_plugin(config: Mapping[str, Any]) -> bool:
    groups = (config.get("config_groups") or {}).values()
    weights = (group.get("weights") or {} for group in groups if isinstance(group, Mapping))
    return any(REQUIRES.items() <= each.items() for each in weights)


def check_takes_adapters(config: Mapping[str, Any]) -> None:
    if config.get(SMOOTHED):
        raise InputError(
            "this checkpoint is smoothed, so a LoRA adapter for its original would answer wrongly; "
            "merge the adapter before `quantize`, or use --scheme w8a16. For an adapter that was "
            f"trained on this checkpoint, remove {SMOOTHED} from config.json"
        )


def rotation_transform(block: int, targets: list[str]) -> dict[str, Any]:
    """Return the entry of `transform_config` that rotates these modules' inputs."""
    inputs = {"targets": targets, "location": "input", "inverse": False}
    weights = {"targets": targets, "location": "weight_input", "inverse": True}
    return {"type": "hadamard", "head_dim": block, "randomize": False, "apply": [inputs, weights]}


class _Group(NamedTuple):
    """One of `config_groups`."""

    bits: int
    group: int | None
    zero_points: bool
    reordered: bool
    inputs: str | None


class _FloatGroup(NamedTuple):
    """FP4's `block` is one row of 16 or 32."""

    bits: int
    block: tuple[int, int] | None


class CompressedTensors(Layout):
    method = "compressed-tensors"
    stock_names = ("compressed-tensors",)

    def __init__(self, config: Mapping[str, Any]) -> None:
        sparse = (config.get("sparsity_config") or {}).get("format", "dense") != "dense"
        ours = needs_plugin(config)
        for key in ["transform_config"] * (not ours) + ["sparsity_config"] * sparse:
            if config.get(key):
                raise InputError(
                    f"quantization_config has a {key}, which is not read; {REQUANTIZE}"
                )
        self._targets = {
            target: _read_group(f"quantization_config's {name}", group)
            for name, group in (config.get("config_groups") or {}).items()
            if group.get("weights")  # Any other rounds only inputs, or a KV cache.
            for target in group.get("targets") or ()
        }
        self._patterns = sorted(target for target in self._targets if target.startswith("re:"))
        ignored = config.get("ignore") or ()
        self._ignored = {*ignored}
        self._ignored_patterns = [re.compile(each[3:]) for each in ignored if each[:3] == "re:"]
        self._ours = ours
        self._rotations = _read_rotations(config.get("transform_config") or {})
        self._rotated_patterns = [each for each in self._rotations if each.startswith("re:")]
        self.int8_on = tuple(config.get(INT8_ON) or ())

    def marks_module(self, leaf: str, header: Header) -> bool:
        packed = leaf in ("weight_packed", "weight_scale", "weight_shape", "weight_zero_point")
        return packed or (leaf == "weight" and header.dtype in ("I8", "F8_E4M3"))

    def read_module(self, name: str, headers: Headers) -> StoredModule:
        """Where several targets match, writers differ on which wins, so the tensors decide."""
        first, *others = self._groups_of(name)
        try:
            return self._read(name, headers, first)
        except InputError:
            for other in others:
                with contextlib.suppress(InputError):
                    return self._read(name, headers, other)
            raise

    def _read(self, name: str, headers: Headers, settings: _Group | _FloatGroup) -> StoredModule:
        if isinstance(settings, _FloatGroup):
            if settings.bits == 8:
                return floats.read_fp8(name, headers, "weight_scale", settings.block)
            factor = "weight_global_scale" if settings.block == (1, 16) else None
            return floats.read_fp4(name, headers, "weight_packed", factor)
        bits, group, zeros, reordered, inputs = settings
        if f"{name}.weight" in headers and (bits == 8 or f"{name}.weight_packed" not in headers):
            rows, columns = need(headers, f"{name}.weight", ["I8"]).shape
            leaves = {"weight": Role.CODES}
        else:
            rows, words = need(headers, f"{name}.weight_packed", ["I32"]).shape
            columns, leaves = words * 32 // bits, {"weight_packed": Role.CODES}
        groups = -(-columns // (group or columns))
        why = f"an int{bits} matrix of {rows} × {columns} in groups of {group or columns}"
        shapes = [(rows, groups), *([] if group else [(1,), ()])]
        scales = need(headers, f"{name}.weight_scale", FLOATS, *shapes, why=why)
        scheme = fitted_scheme(name, bits, group, zeros, columns)
        leaves["weight_scale"] = Role.SCALES
        if zeros or f"{name}.weight_zero_point" in headers:
            stored = headers.get(f"{name}.weight_zero_point")
            plain = stored is not None and stored.dtype == "I8"
            shapes = shapes if plain else [(-(-rows * bits // 32), groups)]
            need(headers, f"{name}.weight_zero_point", ["I32", "I8"], *shapes, why=why)
            leaves["weight_zero_point"] = Role.ZEROS if zeros else Role.NONE
        if reordered or f"{name}.weight_g_idx" in headers:
            need(headers, f"{name}.weight_g_idx", ["I32", "I64"], (columns,), why=why)
            leaves["weight_g_idx"] = Role.ORDER if scheme.group else Role.NONE
        if f"{name}.weight_shape" in headers:
            leaves["weight_shape"] = Role.NONE
        leaves |= unused(name, headers)
        bias = f"{name}.bias" in headers
        module = StoredModule(name, scheme, rows, columns, scales.dtype, bias, leaves, group)
        return self._with_inputs(module, inputs)

    def _with_inputs(self, module: StoredModule, inputs: str | None) -> StoredModule:
        """Inputs stay exact, unless they are int8 for int8 weights or for rotated ones."""
        scheme = replace(module.scheme, rotation=self._rotation_of(module.name, module.columns))
        if inputs == "int8" and (scheme.bits == 8 or scheme.rotation):
            return replace(module, scheme=replace(scheme, inputs=Inputs.INT8))
        if inputs and self._ours:
            raise InputError(
                f"{module.name} is W4A8, but transform_config does not name it; {REDO}"
            )
        return replace(module, scheme=scheme, other_inputs=inputs)

    def expect(self, name: str, rows: int, columns: int) -> StoredModule | None:
        if name in self._ignored or any(each.match(name) for each in self._ignored_patterns):
            return None
        if (settings := next(iter(self._matches(name, "Linear")), None)) is None:
            return None
        if isinstance(settings, _FloatGroup):
            return floats.expected(name, rows, columns, *settings)
        module = expected_integers(name, rows, columns, *settings[:3])
        if module and settings.reordered:
            module = replace(module, leaves={**module.leaves, "weight_g_idx": Role.ORDER})
        return module and self._with_inputs(module, settings.inputs)

    def _rotation_of(self, name: str, columns: int) -> int | None:
        patterns = (target for target in self._rotated_patterns if re.match(target[3:], name))
        block = self._rotations.get(name) or self._rotations.get(next(patterns, ""))
        if block and columns % block:
            raise InputError(f"{name} has {columns} columns, but blocks of {block}; {REDO}")
        return block

    def _matches(self, name: str, *classes: str) -> list[_Group | _FloatGroup]:
        """As in compressed-tensors, a name comes before a pattern, and a pattern before a class."""
        patterns = (target for target in self._patterns if re.match(target[3:], name))
        targets = (name, *patterns, *classes)
        return [self._targets[target] for target in targets if target in self._targets]

    def _groups_of(self, name: str) -> list[_Group | _FloatGroup]:
        if found := self._matches(name, "Linear", "Embedding"):
            return found
        if len(groups := set(self._targets.values())) == 1:  # Under a model's other names.
            return list(groups)
        raise InputError(f"{name} is quantized, but no target of config_groups names it; {REDO}")

    def decode(self, module: StoredModule, leaf: str, tensor: "torch.Tensor") -> "torch.Tensor":
        from vllm_ext_ascend.weights.packing import codes_of_values, codes_of_words, values_of_words

        if module.scheme.floating:
            tensor = floats.decode(module, leaf, tensor)
            return 1 / tensor if leaf == "weight_global_scale" else tensor
        if leaf == "weight_packed":
            return codes_of_words(tensor, module.scheme.bits)
        if leaf == "weight" and module.scheme.bits == 4:  # Each code takes a byte.
            if tensor.min() < -8 or tensor.max() > 7:
                raise InputError(f"{module} has codes beyond the 4 bits of its config; {REDO}")
            return codes_of_values(tensor, 4)
        if leaf == "weight_g_idx":
            return column_order(module, leaf, tensor)
        if leaf == "weight_zero_point" and tensor.element_size() == 4:
            tensor = values_of_words(tensor.T, module.scheme.bits).T[: module.rows]
        if leaf == "weight_zero_point" and not module.scheme.zero_points and tensor.any():
            raise InputError(
                f"{module.name}.{leaf} holds zero points, but quantization_config says that it is "
                "symmetric; correct it"
            )
        whole = leaf in ("weight_scale", "weight_zero_point") and tensor.ndim < 2
        return tensor.expand(module.rows, 1) if whole else tensor


def _read_rotations(transforms: Mapping[str, Any]) -> dict[str, int]:
    """Return the block of each target."""
    found: dict[str, int] = {}
    for name, entry in (transforms.get("config_groups") or {}).items():
        block, targets = entry.get("head_dim"), (entry.get("apply") or [{}])[0].get("targets")
        if block not in STORED_ROTATIONS or entry != rotation_transform(block, targets):
            raise InputError(f"transform_config's {name} is no rotation that is read; {REDO}")
        found |= dict.fromkeys(targets, block)
    return found


def _read_group(source: str, group: Mapping[str, Any]) -> _Group | _FloatGroup:
    weights, inputs = group.get("weights") or {}, group.get("input_activations")
    size = weights.get("group_size")
    strategy = weights.get("strategy") or ("group" if size not in (None, -1) else "channel")
    if weights.get("type", "int") != "int":
        return _read_float_group(source, weights, strategy)
    if strategy not in ("group", "channel", "tensor"):
        raise InputError(
            f"{source} has the strategy {strategy}, which no kernel takes; {REQUANTIZE}"
        )
    bits, size = weights.get("num_bits", 8), size if strategy == "group" and size != -1 else None
    check_scheme(source, bits, size)
    rounding = None
    if inputs:
        kind = "int" if inputs.get("type", "int") == "int" else "FP"
        rounding = f"{kind}{inputs.get('num_bits', 8)}"
    reordered = weights.get("actorder") in ("group", "dynamic", True)
    return _Group(bits, size, not weights.get("symmetric", True), reordered, rounding)


def _read_float_group(source: str, weights: Mapping[str, Any], strategy: str) -> _FloatGroup:
    """Their inputs' rounding is not followed: a kernel takes inputs as it does best."""
    bits, size = weights.get("num_bits", 8), weights.get("block_structure")
    if strategy in ("group", "tensor_group"):
        size = [1, weights.get("group_size")]
    whole = strategy in ("channel", "tensor")
    block = None if whole else floats.block_size(f"the block of {source}", size or ())
    if weights["type"] != "float" or not (
        bits == 8 or (bits, size) in ((4, [1, 16]), (4, [1, 32]))
    ):
        raise InputError(
            f"{source} has {bits}-bit {weights['type']} weights by {strategy}, but FP8, NVFP4 and "
            f"MXFP4 are read; {REQUANTIZE}"
        )
    return _FloatGroup(bits, block)
