"""Fit a new model to its checkpoint, and see that it loads whole. vLLM checks little of that."""

from collections.abc import Callable
from typing import Any

from torch import nn
from vllm.config import ModelConfig
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

from vllm_ext_ascend.compat import wrap
from vllm_ext_ascend.errors import InputError
from vllm_ext_ascend.files.loading import RESTORE, Weights, load_checked, require_all
from vllm_ext_ascend.layers import dense
from vllm_ext_ascend.layers.config import ExtAscendConfig
from vllm_ext_ascend.layers.embedding import compress_embeddings
from vllm_ext_ascend.layers.linear import QuantizedLinearMethod

_CACHE_LEAVES = {
    *("kv_scale", "prob_output_scale"),
    *(f"{part}_{kind}" for part in "qkv" for kind in ("scale", "zero_point")),
}


def prepare(model: nn.Module, config: ExtAscendConfig, model_config: ModelConfig) -> None:
    """For a model or an MTP drafter whose weights `config` describes."""
    tied = any(
        getattr(hf_config, "tie_word_embeddings", False)
        for hf_config in (model_config.hf_config, model_config.hf_text_config)
    )
    compress_embeddings(model, config, tied and model_config.runner_type != "pooling")
    if config.options.on_ascend:
        for module in model.modules():
            _keep_latent_attention_unfused(getattr(module, "impl", None))


def _keep_latent_attention_unfused(attention: Any) -> None:
    """vllm-ascend's fused first steps read both projections' weights, but look at one's method."""
    layers = (getattr(attention, name, None) for name in ("fused_qkv_a_proj", "q_proj"))
    if any(isinstance(getattr(x, "quant_method", None), QuantizedLinearMethod) for x in layers):
        attention.enable_mlapo = False
        attention._fused_preprocess_type = lambda: None  # The sparse variant's switch.


def check_modules(model: nn.Module, config: ExtAscendConfig) -> None:
    """Refuse quantized tensors for dense layers, and biases that only one side has."""
    layer: Any
    for name, layer in model.named_modules():
        if not isinstance(layer, (LinearBase, nn.Linear, nn.Embedding)):
            continue
        method = getattr(layer, "quant_method", None)
        if isinstance(method, QuantizedLinearMethod) and method.parts:
            for part in method.parts:
                if layer.bias is not None and not part.has_bias:
                    raise InputError(f"{part.name}.bias is missing; {RESTORE}")
                if layer.bias is None and part.has_bias and not method.layout.pads_biases:
                    raise InputError(f"{part.name}.bias is surplus; {RESTORE}")
        elif parts := config.find_parts(name):
            leaves = " ".join(f"--keep {part.name.rpartition('.')[2]}" for part in parts)
            raise InputError(
                f"{parts[0]} is quantized, but vLLM builds that layer dense; "
                f"quantize the model again with {leaves}"
            )


def check_loading(model: nn.Module, config: ExtAscendConfig, complete: bool) -> None:
    """Check each tensor as it loads. If `complete`, the first load must fill every parameter."""

    def load(original: Callable[[Weights], set[str] | None], weights: Weights) -> set[str] | None:
        nonlocal complete
        loaded = load_checked(original, _sound(weights, config))
        if complete and loaded is not None:
            complete = False  # Later loads are updates, which may be partial.
            require_all(_tracked_parameters(model), loaded)
        return loaded

    wrap(model, "load_weights", load)


def _sound(weights: Weights, config: ExtAscendConfig) -> Weights:
    """Check scales under their stored names, and drop those of an 8-bit KV cache."""
    for name, tensor in weights:
        parent, _, leaf = name.rpartition(".")
        if config.layout and (module := config.inventory.modules.get(parent)):
            config.layout.check(module, leaf, tensor)
        if not (config.layout and leaf in _CACHE_LEAVES):
            yield name, tensor


def _tracked_parameters(model: nn.Module) -> list[str]:
    """Skip what loaders do not report: experts, KV cache scales and Ascend's derived copies."""
    names = []
    for name, parameter in model.named_parameters():
        layer = model.get_submodule(name.rpartition(".")[0])
        plain = isinstance(layer, (LinearBase, VocabParallelEmbedding))
        if (plain or not hasattr(layer, "quant_method")) and ".ascend_" not in name:
            names += [name] if parameter.numel() and not name.endswith(dense.SCALE) else []
    return names
