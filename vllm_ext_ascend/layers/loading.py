"""Make sure that a checkpoint fills its model exactly. vLLM checks little once it is quantized."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import nn
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

from vllm_ext_ascend.compat import wrap
from vllm_ext_ascend.errors import InputError, first_line
from vllm_ext_ascend.files.values import check_values
from vllm_ext_ascend.layers.config import Fp8Int4Config
from vllm_ext_ascend.layers.linear import Fp8Int4LinearMethod

Weights = Iterable[tuple[str, torch.Tensor]]
_RESTORE = "restore the checkpoint, or use the config.json that belongs to it"


def check_modules(model: nn.Module, config: Fp8Int4Config) -> None:
    """Refuse compressed tensors for dense layers, and biases that only one side has."""
    layer: Any
    for name, layer in model.named_modules():
        if not isinstance(layer, (LinearBase, nn.Linear, nn.Embedding)):
            continue
        method = getattr(layer, "quant_method", None)
        if isinstance(method, Fp8Int4LinearMethod):
            for part in method.parts:
                if part.has_bias != (layer.bias is not None):
                    problem = "surplus" if part.has_bias else "missing"
                    raise InputError(f"{part.name}.bias is {problem}; {_RESTORE}")
        elif parts := config.find_parts(name):
            leaves = " ".join(f"--keep {part.name.rpartition('.')[2]}" for part in parts)
            raise InputError(
                f"{parts[0].name}.weight is quantized, but vLLM builds that layer dense; "
                f"quantize the model again with {leaves}"
            )


def check_loading(model: nn.Module, complete: bool) -> None:
    """Check each tensor as it loads. If `complete`, the first load must fill every parameter."""

    def load(original: Callable[[Weights], set[str] | None], weights: Weights) -> set[str] | None:
        nonlocal complete
        current: str | None = None

        def checked() -> Iterator[tuple[str, torch.Tensor]]:
            nonlocal current
            for name, tensor in weights:
                check_values(name, tensor)
                current = f"{name} {tuple(tensor.shape)}"
                yield name, tensor
                current = None

        try:
            loaded = original(checked())
        except (AssertionError, AttributeError, KeyError, TypeError, ValueError) as error:
            if current is None or isinstance(error, InputError):
                raise
            cause = first_line(error).partition(". ")[0]
            raise InputError(f"{current} is surplus or misshapen ({cause}); {_RESTORE}") from error
        if complete and loaded is not None:
            complete = False  # Later loads are updates, which may be partial.
            if missing := sorted(_tracked_parameters(model) - loaded):
                more = f" (and {len(missing) - 1} more)" if len(missing) > 1 else ""
                raise InputError(f"{missing[0]} is missing{more}; {_RESTORE}")
        return loaded

    wrap(model, "load_weights", load)


def _tracked_parameters(model: nn.Module) -> set[str]:
    """Skip what loaders do not report: experts, KV cache scales and Ascend's derived copies."""
    names = set()
    for name, _ in model.named_parameters():
        layer = model.get_submodule(name.rpartition(".")[0])
        plain = isinstance(layer, (LinearBase, VocabParallelEmbedding))
        if (plain or not hasattr(layer, "quant_method")) and ".ascend_" not in name:
            names.add(name)
    return names
