"""The tensors and the config keys of each layout that `quantize` writes."""

import functools
import itertools
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch

from vllm_ext_ascend.planning.roles import FUSED
from vllm_ext_ascend.quantizer.experts import Matrix
from vllm_ext_ascend.quantizer.plan import Target
from vllm_ext_ascend.quantizer.source import Source
from vllm_ext_ascend.weights.compressed_tensors import REQUIRES, rotation_transform
from vllm_ext_ascend.weights.fp8_int4 import QUANTIZATION_CONFIG
from vllm_ext_ascend.weights.scheme import Inputs, Scheme
from vllm_ext_ascend.weights.weight import QuantizedWeight

WEIGHTS_KEY = "transformers_weights"
_DECODER_MLP = re.compile(r"(?!.*(vis|audio)).*layers\.\d+\.mlp\.\w+")
_EXPERTS = r"re:.*\.experts\.\d+\..*"


class Fp8Int4:
    def __init__(self, source: Source, targets: Mapping[Matrix, Target]) -> None:
        self.source, self.targets = source, targets

    def tensors(self, matrix: Matrix, weight: QuantizedWeight) -> dict[str, torch.Tensor]:
        codes = weight.codes.view(torch.float8_e4m3fn) if weight.scheme.fp8 else weight.codes
        scales = weight.scales[0, 0].clone() if self.targets[matrix].one_scale else weight.scales
        return {matrix.tensor: codes, f"{matrix.tensor}_scale": scales}

    def config(self) -> dict[str, Any]:
        config: dict[str, Any] = {"quantization_config": QUANTIZATION_CONFIG}
        # Without the plugin, Transformers would skip the scales. The shape of an int4 layer stops
        # it; where the decoder may have none, the name of a file that does not exist does.
        int4 = (matrix.module for matrix, t in self.targets.items() if t.scheme.bits == 4)
        if not any(_DECODER_MLP.fullmatch(module) for module in int4):
            config[WEIGHTS_KEY] = "import-vllm_ext_ascend-before-loading.safetensors"
            if text := self.source.config.get("text_config"):  # AutoModelForCausalLM reads no more.
                config["text_config"] = text | {WEIGHTS_KEY: config[WEIGHTS_KEY]}
        return config


class _Form(NamedTuple):
    """What one of `config_groups` describes. A rotation is described elsewhere."""

    scheme: Scheme
    packed: bool

    @classmethod
    def of(cls, matrix: Matrix, scheme: Scheme) -> "_Form":
        plain = scheme.bits == 8 and (scheme.inputs is Inputs.INT8 or matrix.is_table)
        return cls(scheme.unrotated, not plain)

    @property
    def format(self) -> str:
        return "pack-quantized" if self.packed else "int-quantized"


class CompressedTensors:
    """`notes` are further keys of `quantization_config`, which only this plugin reads."""

    def __init__(
        self, source: Source, targets: Mapping[Matrix, Target], notes: Mapping[str, Any]
    ) -> None:
        self.source, self.targets, self._notes = source, targets, notes
        self.needs_plugin = any(t.scheme.rotation or m.is_table for m, t in targets.items())

    def tensors(self, matrix: Matrix, weight: QuantizedWeight) -> dict[str, torch.Tensor]:
        name = f"{self._stored_as(matrix)}.weight"
        # Other tools divide by a scale.
        scales = weight.scales.masked_fill(
            weight.scales == 0, torch.finfo(weight.scales.dtype).tiny
        )
        if not _Form.of(matrix, weight.scheme).packed:
            return {name: weight.codes, f"{name}_scale": scales}
        unsigned = weight.codes.view(torch.uint8) ^ (0x88 if weight.scheme.bits == 4 else 0x80)
        return {
            f"{name}_packed": unsigned.view(torch.int32),
            f"{name}_scale": scales,
            f"{name}_shape": torch.tensor([matrix.rows, matrix.columns]),
        }

    def config(self) -> dict[str, Any]:
        return {"quantization_config": self._quantization_config()}

    def _quantization_config(self) -> dict[str, Any]:
        linears: dict[_Form, list[Matrix]] = defaultdict(list)
        experts: dict[_Form, dict[str, None]] = defaultdict(dict)
        for matrix, target in self.targets.items():
            form = _Form.of(matrix, target.scheme)
            if matrix.expert:
                experts[form][_experts_pattern(matrix.expert[0])] = None
            else:
                linears[form].append(matrix)
        # Transformers takes the scheme of all experts from the first group.
        groups = {s: list(each) if len(experts) > 1 else [_EXPERTS] for s, each in experts.items()}
        *others, usual = sorted(linears, key=lambda form: len(linears[form])) or groups
        for form in others:
            names = [name for matrix in linears[form] for name in self._names(matrix)]
            groups[form] = groups.get(form, []) + names
        groups[usual] = ["Linear"]
        formats = {form.format for form in groups}
        config = {
            "quant_method": "compressed-tensors",
            "format": formats.pop() if len(formats) == 1 else "mixed-precision",
            "quantization_status": "compressed",
            "config_groups": {
                f"group_{number}": self._group(form, targets)
                for number, (form, targets) in enumerate(groups.items())
            },
            "ignore": self._ignored(),
        }
        if rotations := self._rotations():
            config["transform_config"] = {"config_groups": rotations}
        return config | dict(self._notes)

    def _group(self, form: _Form, targets: list[str]) -> dict[str, Any]:
        scheme, integers = form.scheme, {"type": "int", "symmetric": True}
        strategy = {"strategy": "group" if scheme.group else "channel", "group_size": scheme.group}
        weights = integers | strategy | {"num_bits": scheme.bits, "dynamic": False}
        activations = integers | {"num_bits": 8, "strategy": "token", "dynamic": True}
        return {
            "targets": targets,
            "format": form.format,
            "weights": weights | (REQUIRES if self.needs_plugin else {}),
            "input_activations": activations if scheme.inputs is Inputs.INT8 else None,
        }

    def _rotations(self) -> dict[str, Any]:
        """One pattern names a projection in all layers, if they agree. Experts always do."""
        blocks: dict[str, dict[str, int | None]] = defaultdict(dict)
        for matrix in self.source.matrices:
            name, target = self._stored_as(matrix), self.targets.get(matrix)
            pattern = f"re:{re.escape(name)}$"
            one_layer = re.sub(r"(?<=experts\\\.)\d+", r"\\d+", pattern) if matrix.expert else name
            all_layers = re.sub(r"(?<=\.)\d+(?=\\\.)", r"\\d+", pattern)
            blocks[all_layers][one_layer] = target.scheme.rotation if target else None
        targets: dict[int | None, list[str]] = defaultdict(list)
        for all_layers, layers in blocks.items():
            alike = len(set(layers.values())) == 1
            for layer, block in itertools.islice(layers.items(), 1 if alike else None):
                targets[block].append(all_layers if alike else layer)
        return {f"hadamard_{b}": rotation_transform(b, each) for b, each in targets.items() if b}

    def loads_in_transformers(self) -> bool:
        """Its 5.14 unpacks experts of one packed scheme, and renames no other packed module."""
        if (family := self.source.family) is None:
            return True
        built = [m for m in self.source.matrices if family.locate(m.tensor)[0]]
        for matrix in built:
            renamed = not self._path(matrix).endswith(self._stored_as(matrix))
            if renamed and matrix in self.targets and not matrix.expert:
                return False
        experts = {self.targets.get(matrix) for matrix in built if matrix.expert}
        if experts <= {None}:
            return not any(matrix.expert and matrix.first_row is None for matrix in built)
        merges = any("experts.*." in pattern for pattern in family.merged)
        exact = all(target and target.scheme.inputs is Inputs.FLOAT for target in experts)
        return merges and len(experts) == 1 and exact

    def _path(self, matrix: Matrix) -> str:
        family = self.source.family
        return ((family and family.locate(matrix.tensor)[0]) or matrix.tensor).removesuffix(
            ".weight"
        )

    def _stored_as(self, matrix: Matrix) -> str:
        """vLLM takes a vision model's old and new names; Transformers 5.14 unpacks only the new."""
        path = self._path(matrix)
        modern = "vision_config" in self.source.config and path.startswith("model.language_model.")
        return path if modern and not matrix.expert else matrix.module

    def _names(self, matrix: Matrix) -> list[str]:
        """vLLM looks a module up by the checkpoint's name, and Transformers by its own."""
        return list(dict.fromkeys((matrix.module, self._path(matrix))))

    def _ignored(self) -> list[str]:
        family = self.source.family
        tied = [path.removesuffix(".weight") for path in family.tied_tables()] if family else []
        dense = [matrix for matrix in self.source.matrices if matrix not in self.targets]
        names = [name for matrix in dense for name in self._every_name(matrix)]
        return list(dict.fromkeys(["lm_head", *tied, *sorted(names)]))

    def _every_name(self, matrix: Matrix) -> Iterator[str]:
        if matrix.expert:
            yield _experts_pattern(matrix.expert[0])
            return
        yield from self._names(matrix)
        parent, _, leaf = matrix.module.rpartition(".")
        yield from (f"{parent}.{whole}" for whole, parts in FUSED.items() if leaf in parts)
        # vLLM has names of its own for the insides of towers and of LongCat's drafter.
        family, path = self.source.family, self._path(matrix)
        if matrix.module.startswith("model.mtp.") and (n := self.source.text.get("num_layers")):
            yield from ("eh_proj", rf"re:.*layers\.({n}|{2 * n})\..*")
        if family and path in family.modules and not family.in_language_model(path):
            towers = (part for part in path.split(".")[:-1] if part not in self._compressed_parts)
            yield from (rf"re:(.*\.)?{tower}\..*" for tower in itertools.islice(towers, 1))

    @functools.cached_property
    def _compressed_parts(self) -> set[str]:
        names = (name for matrix in self.targets for name in self._names(matrix))
        return {"model", "language_model", *(part for name in names for part in name.split("."))}


def _experts_pattern(block: str) -> str:
    """Match one layer's experts under any prefix and any name of their parent or projections."""
    layer = re.search(r"(\w+\.\d+)\.(.*\.)?experts$", block)
    if layer is None:
        return rf"re:{re.escape(block)}\..*"
    drafter = r"(?=.*\bmtp\b)" if re.search(r"\bmtp\b", block) else r"(?!.*\bmtp\b)"
    return rf"re:{drafter}(.*\.)?{re.escape(layer[1])}\.(.*\.)?experts\.\d+\..*"
