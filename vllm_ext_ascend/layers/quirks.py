"""What some of vLLM's models do to a layer, besides loading it as it is stored and calling it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from vllm.config import get_current_vllm_config_or_none
from vllm.distributed import get_tp_group

from vllm_ext_ascend.files.loading import Weights, require_shape
from vllm_ext_ascend.layers.experts.method import LoadsExpertWeights
from vllm_ext_ascend.planning import anatomy
from vllm_ext_ascend.planning.roles import ROUTERS, is_read_raw
from vllm_ext_ascend.weights.layout import StoredModule
from vllm_ext_ascend.weights.stacks import STACK

_GROUPS = ("mamba_n_groups", "n_groups")
_ROUTING_BIAS = "e_score_correction_bias"
_DRAFTERS_TABLES = {"embed.weight": "mtp.0.emb.tok_emb.weight", "head.weight": "mtp.0.head.weight"}


def stays_dense(layer: Any, prefix: str) -> bool:
    """Whether the model needs this layer's own 16-bit `weight`."""
    leaf = prefix.rpartition(".")[2]
    # Mamba-2 gives it a loader of its own if the ranks must share a group of states.
    regrouped = leaf == "in_proj" and len(getattr(layer, "output_sizes", ())) < 2
    ranks = getattr(layer, "tp_size", 1)
    return (
        leaf in ROUTERS
        or is_read_raw(prefix)
        or (regrouped and ranks > 1 and bool(_setting(*_GROUPS)))
    )


def keys_are_values() -> bool:
    """Whether the loader repeats `k_proj` where the checkpoint has no `v_proj`."""
    return bool(_setting("attention_k_eq_v"))


def own_fusions(layer: Any) -> dict[str, list[str]]:
    """MiniMax-M3's sparse layers fuse more into `qkv_proj` than its class declares."""
    if not hasattr(layer, "total_num_index_heads"):
        return {}
    return {"qkv_proj": ["q_proj", "k_proj", "v_proj", "index_q_proj", "index_k_proj"]}


def as_loaded(module: StoredModule) -> StoredModule:
    """Return it with the names of the parameters that the loader looks for."""
    model = getattr(get_current_vllm_config_or_none(), "model_config", None)
    if not str(getattr(model, "architecture", "")).startswith("MiniMaxM3"):
        return module
    leaves = {leaf.removesuffix("_inv"): role for leaf, role in module.leaves.items()}
    return replace(module, leaves=leaves)


def reorders_rows(prefix: str) -> bool:
    """Whether the loader takes the first dimension of each of the layer's tensors for its rows."""
    return prefix.endswith(".query_key_value") and _setting("model_type") in ("bloom", "gpt_neox")


def needs_dense_tensors(parts: Sequence[StoredModule]) -> bool:
    return anatomy.needs_dense_tensors(_setting("model_type"), parts)


def place_routing_biases(model: nn.Module, weights: Weights) -> Weights:
    """Laguna stores one among its experts, whose loader skips all but their matrices."""
    for name, tensor in weights:
        if name.endswith(f".experts.{_ROUTING_BIAS}"):
            path = name.replace(_ROUTING_BIAS, f"routed_experts.{_ROUTING_BIAS}")
            if (bias := dict(model.named_parameters(remove_duplicate=False)).get(path)) is not None:
                require_shape(name, tensor.shape, bias.shape)
                bias.data.copy_(tensor)
                continue
        yield name, tensor


def offer_tables(model: nn.Module, weights: Weights) -> Weights:
    """vllm-ascend's MTP for DeepSeek-V4 takes the model's tables only under the vendor's method."""
    if type(model).__module__ != "vllm_ascend.models.deepseek_v4.mtp":
        return weights
    return ((_DRAFTERS_TABLES.get(name, name), tensor) for name, tensor in weights)


def split_dense_stacks(model: nn.Module, weights: Weights) -> Weights:
    """gpt-oss copies a dense stack past the layer's loader, but not an expert that comes alone."""
    methods: list[Any] = [getattr(layer, "quant_method", None) for layer in model.modules()]
    ours = any(isinstance(each, LoadsExpertWeights) and each.moe.has_bias for each in methods)
    for name, tensor in weights:
        if ours and (match := STACK.fullmatch(name)) and match[3] in ("", "_bias"):
            leaf = "bias" if match[3] else "weight"
            for index, one in enumerate(tensor):
                yield f"{match[1]}.{index}.{match[2]}.{leaf}", one
        else:
            yield name, tensor


class DividedActivation(nn.Module):
    """An activation whose result AutoAWQ divides, having multiplied the next layer's columns."""

    def __init__(self, activation: nn.Module, columns: int, device: torch.device) -> None:
        super().__init__()
        self.activation = activation
        scales = torch.empty(columns, dtype=torch.float32, device=device)
        self.scales = nn.Parameter(scales, requires_grad=False)
        vars(self.scales)["weight_loader"] = _load_share

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return (self.activation(x) / self.scales).to(x.dtype)


def divide_activations(model: nn.Module, widths: Mapping[str, int]) -> None:
    """`widths` are by the activations' names in the checkpoint, which may lack the first part."""
    for path, activation in list(model.named_modules(remove_duplicate=False)) if widths else ():
        if width := widths.get(path) or widths.get(path.partition(".")[2]):
            parent, _, leaf = path.rpartition(".")
            mlp, share = model.get_submodule(parent), width // get_tp_group().world_size
            setattr(mlp, leaf, DividedActivation(activation, share, next(mlp.parameters()).device))


def _load_share(param: nn.Parameter, tensor: torch.Tensor) -> None:
    group = get_tp_group()
    param.data.copy_(tensor.chunk(group.world_size)[group.rank_in_group])


def _setting(*keys: str) -> Any:
    model = getattr(get_current_vllm_config_or_none(), "model_config", None)
    text = getattr(model, "hf_text_config", None)
    return next(filter(None, (getattr(text, key, None) for key in keys)), None)
