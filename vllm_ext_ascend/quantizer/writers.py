"""The tensors and the `quantization_config` of each layout that `quantize` writes."""

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch

from vllm_ext_ascend.quantizer.experts import Matrix
from vllm_ext_ascend.quantizer.plan import FUSED, Target
from vllm_ext_ascend.quantizer.source import Source
from vllm_ext_ascend.weights.fp8_int4 import QUANTIZATION_CONFIG
from vllm_ext_ascend.weights.scheme import Scheme
from vllm_ext_ascend.weights.weight import QuantizedWeight


class Fp8Int4:
    def __init__(self, targets: Mapping[Matrix, Target]) -> None:
        self.targets = targets

    def tensors(self, matrix: Matrix, weight: QuantizedWeight) -> dict[str, torch.Tensor]:
        codes = weight.codes.view(torch.float8_e4m3fn) if weight.scheme.fp8 else weight.codes
        scales = weight.scales[0, 0].clone() if self.targets[matrix].one_scale else weight.scales
        return {matrix.tensor: codes, f"{matrix.tensor}_scale": scales}

    def config(self) -> dict[str, Any]:
        return QUANTIZATION_CONFIG


class CompressedTensors:
    """`pack-quantized`, or `int-quantized` where activations are rounded to int8 too."""

    def __init__(
        self, source: Source, targets: Mapping[Matrix, Target], int8_activations: bool
    ) -> None:
        self.source, self.targets, self.int8_activations = source, targets, int8_activations
        self.format = "int-quantized" if int8_activations else "pack-quantized"

    def tensors(self, matrix: Matrix, weight: QuantizedWeight) -> dict[str, torch.Tensor]:
        name = f"{matrix.module}.weight"
        # Other tools divide by a scale.
        scales = weight.scales.masked_fill(
            weight.scales == 0, torch.finfo(weight.scales.dtype).tiny
        )
        if self.int8_activations:
            return {name: weight.codes, f"{name}_scale": scales}
        unsigned = weight.codes.view(torch.uint8) ^ (0x88 if weight.scheme.bits == 4 else 0x80)
        return {
            f"{name}_packed": unsigned.view(torch.int32),
            f"{name}_scale": scales,
            f"{name}_shape": torch.tensor([matrix.rows, matrix.columns]),
        }

    def config(self) -> dict[str, Any]:
        linears: dict[Scheme, list[Matrix]] = defaultdict(list)
        experts: dict[Scheme, dict[str, None]] = defaultdict(dict)
        for matrix, target in self.targets.items():
            if matrix.expert:
                experts[target.scheme][_experts_pattern(matrix.expert[0])] = None
            else:
                linears[target.scheme].append(matrix)
        # Transformers takes the scheme of all experts from the first group.
        groups = {scheme: list(patterns) for scheme, patterns in experts.items()}
        usual = max(
            linears, key=lambda scheme: len(linears[scheme]), default=next(iter(groups), None)
        )
        for scheme, matrices in linears.items():
            names = [name for matrix in matrices for name in self._names(matrix)]
            groups[scheme] = groups.get(scheme, []) + names
        if usual:
            groups[usual] = ["Linear"]
        return {
            "quant_method": "compressed-tensors",
            "format": self.format,
            "quantization_status": "compressed",
            "config_groups": {
                f"group_{number}": self._group(scheme, targets)
                for number, (scheme, targets) in enumerate(groups.items())
            },
            "ignore": self._ignored(),
        }

    def _group(self, scheme: Scheme, targets: list[str]) -> dict[str, Any]:
        integers = {"type": "int", "symmetric": True}
        strategy = {"strategy": "group" if scheme.group else "channel", "group_size": scheme.group}
        activations = integers | {"num_bits": 8, "strategy": "token", "dynamic": True}
        return {
            "targets": targets,
            "format": self.format,
            "weights": integers | strategy | {"num_bits": scheme.bits, "dynamic": False},
            "input_activations": activations if self.int8_activations else None,
        }

    def _names(self, matrix: Matrix) -> list[str]:
        """vLLM looks a module up by the checkpoint's name, and Transformers by its own."""
        family = self.source.family
        path = (family and family.locate(matrix.tensor)[0]) or matrix.tensor
        return list(dict.fromkeys((matrix.module, path.removesuffix(".weight"))))

    def _ignored(self) -> list[str]:
        family, names = self.source.family, ["lm_head"]
        for matrix in self.source.matrices:
            if matrix in self.targets:
                continue
            if matrix.expert:
                names.append(_experts_pattern(matrix.expert[0]))
                continue
            names += self._names(matrix)
            parent, _, leaf = matrix.module.rpartition(".")
            names += [f"{parent}.{whole}" for whole, parts in FUSED.items() if leaf in parts]
            if family is None:
                continue
            # vLLM has names of its own for the insides of towers and of LongCat's drafter.
            path = family.locate(matrix.tensor)[0]
            if path and not family.in_language_model(path):
                if tower := re.search(r"\b(?!model\b|thinker\b)\w+\.", path):
                    names += [rf"re:(.*\.)?{tower[0][:-1]}\..*"] * (tower[0] != "lm_head.")
            elif matrix.module.startswith("model.mtp.") and hasattr(family.text, "num_layers"):
                layers = family.text.num_layers
                names += ["eh_proj", rf"re:.*layers\.({layers}|{2 * layers})\..*"]
        if family:
            names += [path.removesuffix(".weight") for path in family.tied_tables()]
        return list(dict.fromkeys(names))


def _experts_pattern(block: str) -> str:
    """Match one layer's experts under any prefix and any name of their parent or projections."""
    layer = re.search(r"(\w+\.\d+)\.(.*\.)?experts$", block)
    if layer is None:
        return rf"re:{re.escape(block)}\..*"
    drafter = r"(?=.*\bmtp\b)" if re.search(r"\bmtp\b", block) else r"(?!.*\bmtp\b)"
    return rf"re:{drafter}(.*\.)?{re.escape(layer[1])}\.(.*\.)?experts\.\d+\..*"
