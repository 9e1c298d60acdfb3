"""Fit a new model to its checkpoint."""

from typing import Any

import torch
from torch import nn
from vllm.config import ModelConfig
from vllm.model_executor.layers.linear import LinearBase

from vllm_ext_ascend import settings
from vllm_ext_ascend.errors import InputError
from vllm_ext_ascend.files.loading import RESTORE
from vllm_ext_ascend.layers import mlp, tables
from vllm_ext_ascend.layers.config import ExtAscendConfig
from vllm_ext_ascend.layers.cpu import take_dense_heads
from vllm_ext_ascend.layers.embedding import QuantizedEmbeddingMethod, compress_embeddings
from vllm_ext_ascend.layers.experts.method import LoadsExpertWeights
from vllm_ext_ascend.layers.inventory import block_of
from vllm_ext_ascend.layers.linear import QuantizedLinearMethod
from vllm_ext_ascend.layers.methods import stored_method
from vllm_ext_ascend.layers.report import report_expanded
from vllm_ext_ascend.layers.weight_converter import WeightConverter
from vllm_ext_ascend.weights.layout import StoredModule


def prepare(model: nn.Module, config: ExtAscendConfig, model_config: ModelConfig) -> None:
    """For a model or an MTP drafter whose weights `config` describes."""
    tied = any(
        getattr(hf_config, "tie_word_embeddings", False)
        for hf_config in (model_config.hf_config, model_config.hf_text_config)
    )
    compress_embeddings(model, config, tied and model_config.runner_type != "pooling")
    if config.options.int8_weights and not settings.kept(model_config.hf_config, "dense_tables"):
        asked = settings.kept(model_config.hf_config, "settings") or {}
        read_by_rows = bool(asked.get("draft_head") or asked.get("draft_vocab"))
        tables.round_after_loading(model, config.options, model_config, read_by_rows)
    if config.options.device == "cpu":
        take_dense_heads(model)
    if config.options.on_ascend:
        mlp.watch(model)
        for module in model.modules():
            _keep_latent_attention_unfused(getattr(module, "impl", None))


def _keep_latent_attention_unfused(attention: Any) -> None:
    """vllm-ascend's fused first steps read both projections' weights, but look at one's method."""
    layers = (getattr(attention, name, None) for name in ("fused_qkv_a_proj", "q_proj"))
    if any(isinstance(getattr(x, "quant_method", None), QuantizedLinearMethod) for x in layers):
        attention.enable_mlapo = False
        attention._fused_preprocess_type = lambda: None  # The sparse variant's switch.


def fit_layers(
    model: nn.Module, config: ExtAscendConfig, dtype: torch.dtype, drafter: bool = False
) -> WeightConverter | None:
    """Give each quantized module a layer that holds it, or else have it expanded as it loads.

    A drafter's paths repeat the target's, so its layers go by their prefixes.
    """
    if config.layout is None:
        return None
    converter, stored = WeightConverter(config.layout, dtype), config.inventory.modules
    experts: set[str] = set()
    found: set[str] = set()
    layer: Any
    for path, layer in model.named_modules():
        if drafter:
            path = getattr(layer, "prefix", "")
        elif isinstance(layer, LinearBase) and layer.quant_config is config and not _parts(layer):
            _bind_by_path(layer, path, config)
        method = getattr(layer, "quant_method", None)
        if parts := _parts(layer):
            _check_biases(layer, parts, config.layout.pads_biases)
            converter.held.update(part.name for part in parts)
            converter.by_rows |= {part.name: part for part in parts if layer.quant_method.by_rows}
        elif isinstance(method, QuantizedEmbeddingMethod):
            converter.held.add(method.module.name)
        elif isinstance(method, LoadsExpertWeights) and method.weights.projections:
            experts.add(method.weights.name)
        elif isinstance(layer, (LinearBase, nn.Linear, nn.Embedding)):
            named = config.inventory.named_parts(path, config.packed_modules_mapping)
            parts = list(filter(None, named.values()))
            found.update(part.name for part in parts)
        if getattr(layer, "bias", None) is not None:
            converter.biased.update(part.name for part in parts)
    converter.held.update(name for name in stored if name.rsplit(".", 2)[0] in experts)
    # A loader may rename a module in any way, but keeps it in its numbered layer.
    here = set(map(block_of, converter.held | found)) - {""}
    others = (name for name in stored if name not in converter.held)
    converter.expanded = {
        name: stored[name] for name in others if name in found or block_of(name) in here
    }
    for module in converter.expanded.values():
        report_expanded(module.name, str(module.scheme))
    return converter


def _parts(layer: nn.Module) -> list[StoredModule]:
    method = getattr(layer, "quant_method", None)
    return list(method.parts) if isinstance(method, QuantizedLinearMethod) else []


def _bind_by_path(layer: Any, path: str, config: ExtAscendConfig) -> None:
    """A layer's `prefix` is whatever its model passed in, but its loader goes by the path."""
    if (method := stored_method(config, layer, path)) is None:
        return
    columns = layer.weight.shape[1]
    for name in layer._parameters.keys() - {"bias"}:
        delattr(layer, name)
    sizes = layer.output_partition_sizes, layer.input_size, layer.output_size
    method.create_weights(layer, columns, *sizes, layer.params_dtype)
    layer.quant_method = method
    if operator := getattr(layer, "custom_op", None):  # vllm-ascend's has copied the old method.
        operator.update_attrs()


def _check_biases(layer: Any, parts: list[StoredModule], padded: bool) -> None:
    for part in parts:
        if layer.bias is not None and not part.has_bias:
            raise InputError(f"{part.name}.bias is missing; {RESTORE}")
        if layer.bias is None and part.has_bias and not padded:
            raise InputError(f"{part.name}.bias is surplus; {RESTORE}")
