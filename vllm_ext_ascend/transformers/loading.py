"""Fit a Transformers model to an `fp8_int4` checkpoint, around Transformers' own loader."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from vllm_ext_ascend.errors import InputError
from vllm_ext_ascend.files.loading import require_all, require_shape
from vllm_ext_ascend.files.shards import read_headers
from vllm_ext_ascend.files.values import check_values
from vllm_ext_ascend.quantizer.family import Family
from vllm_ext_ascend.transformers.modules import Quantized, TiedHead, quantized
from vllm_ext_ascend.weights.fp8_int4 import INT4, Fp8Int4
from vllm_ext_ascend.weights.scheme import FP8
from vllm_ext_ascend.weights.weight import QuantizedWeight


class Loading:
    """Swaps the modules of a model on the meta device. Call `finish` once it has its weights."""

    def __init__(self, model: Any, files: Sequence[str], config: Mapping[str, Any]) -> None:
        self._model = model
        headers = {n: h for file in files for n, h in read_headers(Path(file)).items()}
        stored = {f"{name}.weight": m for name, m in Fp8Int4(config).read(headers).items()}
        family = Family(model)
        self._dtypes: dict[str, torch.dtype] = {}
        self._special: dict[str, nn.Module] = {}
        for name in headers:
            target, as_stored = family.locate(name)
            if target is None:
                continue
            self._dtypes[target] = family.state[target].dtype
            module = stored.get(name)
            if module and not as_stored:
                raise InputError(
                    f"Transformers rearranges {name} as it loads, which it cannot do to quantized "
                    f"weights; serve the model with vLLM, or quantize it with --keep {module.name}"
                )
            if as_stored:  # Transformers checks no shapes once a quantizer takes part.
                shape = (module.rows, module.columns) if module else headers[name].shape
                require_shape(name, shape, family.state[target].shape)
            if module:
                codes = torch.uint8 if module.scheme == INT4 else torch.float8_e4m3fn
                self._swap(
                    target.removesuffix(".weight"),
                    torch.empty(headers[name].shape, dtype=codes),
                    torch.empty(headers[f"{name}_scale"].shape, dtype=torch.bfloat16),
                )
        layers = (
            n for n, m in model.named_modules() if isinstance(m, nn.Linear) and "layers." in n
        )
        tied = model.all_tied_weights_keys
        require_all((f"{name}.weight" for name in layers), {*self._dtypes, *tied})
        self._ties = {t: tied.pop(t) for t in list(tied) if self._is_quantized(tied[t])}
        for target, source in list(self._ties.items()):
            self._tie(target, source)

    def _swap(self, name: str, weight: torch.Tensor, scale: torch.Tensor) -> None:
        dense = self._model.get_submodule(name)
        self._model.set_submodule(name, quantized(name, dense, weight, scale))
        # One with arithmetic of its own, such as Gemma's scaled embedding, comes back decoded.
        if type(dense).forward not in (nn.Linear.forward, nn.Embedding.forward):
            self._special[name] = dense

    def _is_quantized(self, tensor: str) -> bool:
        return isinstance(self._model.get_submodule(tensor.rpartition(".")[0]), Quantized)

    def _tie(self, target: str, source: str) -> None:
        name, table = target.removesuffix(".weight"), source.removesuffix(".weight")
        head = self._model.get_submodule(name)
        if target in self._dtypes:  # The checkpoint has it too.
            del self._ties[target]
        elif type(head) is not nn.Linear:
            raise InputError(f"{target} is tied to {source}; quantize with --keep {table}")
        else:
            self._model.set_submodule(name, TiedHead(head, self._model.get_submodule(table)))
            if table in self._special:
                self._special[name] = head

    def finish(self) -> None:
        model = self._model
        for name, module in model.named_modules():
            if isinstance(module, Quantized):
                check_values(f"{name}.weight_scale", module.weight_scale)
                module.settle()
        # With a quantizer, Transformers leaves each tensor that it renames in the file's dtype.
        for name, parameter in model.named_parameters():
            if parameter.is_floating_point() and parameter.dtype != torch.float32:
                parameter.data = parameter.data.to(self._dtypes.get(name, parameter.dtype))
        for name, dense in self._special.items():
            self._restore(name, dense)

    def _restore(self, name: str, dense: Any) -> None:
        held = self._model.get_submodule(name)
        if source := self._ties.get(f"{name}.weight"):
            self._model.all_tied_weights_keys[f"{name}.weight"] = source
            dense.weight = self._model.get_parameter(source)
        else:
            dense.to_empty(device=held.weight.device)
            self._model._init_weights(dense)  # For its computed buffers.
            matrix = QuantizedWeight(INT4 if held.int4 else FP8, held.weight, held.weight_scale)
            dense.weight = nn.Parameter(matrix.dequantize().to(held.dtype))
        if hasattr(held, "bias"):
            dense.bias = held.bias
        self._model.set_submodule(name, dense.eval())
