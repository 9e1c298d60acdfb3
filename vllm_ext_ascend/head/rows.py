"""Chosen rows of an output layer, whole on every rank, so that scoring needs no communication."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from vllm_ext_ascend.errors import InputError
from vllm_ext_ascend.files.values import check_values
from vllm_ext_ascend.weights.scheme import FP8, INT8
from vllm_ext_ascend.weights.weight import QuantizedWeight


class CompactHead(nn.Module):
    """Takes an output layer's place and its tensors, and keeps the rows of `token_ids`.

    With `fixed_rows`, those rows are used and the checkpoint gives only the bias. With
    `fixed_bias` as well, it gives nothing.
    """

    def __init__(
        self,
        token_ids: Sequence[int],
        vocab_size: int,
        width: int,
        dtype: torch.dtype,
        has_bias: bool = False,
        fixed_rows: torch.Tensor | None = None,
        fixed_bias: torch.Tensor | None = None,
    ) -> None:
        super().__init__()
        self.vocab_size = vocab_size
        self.filled: set[str] = set()
        self._host_ids = list(token_ids)
        self._shape = (len(token_ids), width)
        self._fixed_rows, self._fixed_bias = fixed_rows, fixed_bias
        self._stored_rows: dict[str, torch.Tensor] = {}
        self.token_ids: torch.Tensor
        self.register_buffer("token_ids", torch.tensor(self._host_ids), persistent=False)
        self.weight = _parameter(self._shape, dtype, self._load_weight)
        self.bias = _parameter((len(token_ids),), dtype, self._load_bias) if has_bias else None

    def forward(self, hidden: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
        """Return one logit a row, computed in `dtype` if one is given."""
        dtype = dtype or hidden.dtype
        bias = None if self.bias is None else self.bias.to(dtype)
        return functional.linear(hidden.to(dtype), self.weight.to(dtype), bias)

    def scatter(self, logits: torch.Tensor) -> torch.Tensor:
        """Widen the rows' logits to the vocabulary, with minus infinity elsewhere."""
        wide = logits.new_full((*logits.shape[:-1], self.vocab_size), -torch.inf)
        # Flat: on any dimension but the first, Ascend A2 and A3 transpose all of `wide`, twice.
        starts = torch.arange(0, wide.numel(), self.vocab_size, device=wide.device)
        places = (starts[:, None] + self.token_ids).flatten()
        wide.view(-1).index_copy_(0, places, logits.flatten())
        return wide

    def load_weights(self, weights: Iterable[tuple[str, torch.Tensor]]) -> set[str]:
        """Take tensors of the full layer: `weight`, `bias`, and an 8-bit table's `weight_scale`."""
        for name, tensor in weights:
            if name == "bias" and self.bias is not None and self._fixed_bias is None:
                _feed(self.bias, tensor)
            elif self._fixed_rows is not None:
                continue
            elif name == "weight" and tensor.element_size() > 1:
                _feed(self.weight, tensor)
            elif name in ("weight", "weight_scale"):
                self._take_quantized(name, tensor)
            else:
                raise InputError(
                    f"the head's tensor {name} cannot be read by rows; use a head file"
                )
        return set(self.filled)

    def _register_bias(self) -> None:
        """vLLM's Transformers backend calls this once it meets a bias among the weights."""
        if getattr(self, "bias", None) is None:
            self.bias = _parameter(self._shape[:1], self.weight.dtype, self._load_bias)

    def load_fixed_rows(self) -> None:
        if self._fixed_rows is not None:
            _feed(self.weight, self._fixed_rows)
        if self._fixed_bias is not None:
            _feed(self.bias, self._fixed_bias)

    def _take_quantized(self, name: str, tensor: torch.Tensor) -> None:
        """Codes and scales come in either order; the second completes the rows."""
        self._stored_rows[name] = self._select(
            tensor.view(torch.uint8) if tensor.dtype == torch.float8_e4m3fn else tensor
        )
        if len(self._stored_rows) == 2:
            codes, scales = self._stored_rows.pop("weight"), self._stored_rows.pop("weight_scale")
            scheme = INT8 if codes.dtype == torch.int8 else FP8
            _feed(self.weight, QuantizedWeight(scheme, codes, scales).dequantize(), selected=True)

    def _select(self, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.shape[:1] != (self.vocab_size,):
            raise InputError(
                f"the head has shape {tuple(tensor.shape)}, not {self.vocab_size} rows; "
                "use the config.json that belongs to these weights"
            )
        return tensor[self._host_ids]

    def _load_weight(
        self, param: nn.Parameter, loaded_weight: torch.Tensor, selected: bool = False
    ) -> None:
        if self._fixed_rows is not None:
            loaded_weight, selected = self._fixed_rows, True
        self._fill("weight", param, loaded_weight if selected else self._select(loaded_weight))

    def _load_bias(self, param: nn.Parameter, loaded_weight: torch.Tensor) -> None:
        fixed = self._fixed_bias
        self._fill("bias", param, self._select(loaded_weight) if fixed is None else fixed)

    def _fill(self, name: str, param: nn.Parameter, rows: torch.Tensor) -> None:
        shape = self._shape[: param.ndim]
        if rows.shape != shape:
            raise InputError(
                f"the head's {name} gives rows of {tuple(rows.shape)}, not {shape}; "
                "use the config.json that belongs to these weights"
            )
        check_values(f"the head's {name}", rows)
        self._store(param, rows)
        self.filled.add(name)

    def _store(self, param: nn.Parameter, rows: torch.Tensor) -> None:
        param.data.copy_(rows)


def _parameter(
    shape: tuple[int, ...], dtype: torch.dtype, loader: Callable[..., None]
) -> nn.Parameter:
    parameter = nn.Parameter(torch.zeros(shape, dtype=dtype), requires_grad=False)
    vars(parameter)["weight_loader"] = loader
    return parameter


def _feed(parameter: Any, tensor: torch.Tensor, **options: bool) -> None:
    """Go through the parameter's current loader, which vLLM replaces during a reload."""
    parameter.weight_loader(parameter, tensor, **options)
