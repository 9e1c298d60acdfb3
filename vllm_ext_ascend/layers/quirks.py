"""What some of vLLM's models do to a layer, besides loading it as it is stored and calling it."""

from collections.abc import Sequence
from typing import Any

from torch import nn
from vllm.config import get_current_vllm_config_or_none

from vllm_ext_ascend.files.loading import Weights, require_shape
from vllm_ext_ascend.weights.layout import Role, StoredModule

# Models and devices read a router's weight, or its dtype, without calling the layer.
_ROUTERS = ("gate", "router", "modality_router")
_GROUPS = ("mamba_n_groups", "n_groups")
_ROUTING_BIAS = "e_score_correction_bias"
_LLAMA_4_PERMUTES = ("weight", "weight_packed", "weight_scale")


def stays_dense(layer: Any, prefix: str) -> bool:
    """Whether the model needs this layer's own 16-bit `weight`."""
    leaf = prefix.rpartition(".")[2]
    # Mamba-2 gives it a loader of its own if the ranks must share a group of states.
    regrouped = leaf == "in_proj" and len(getattr(layer, "output_sizes", ())) < 2
    ranks = getattr(layer, "tp_size", 1)
    return leaf in _ROUTERS or (regrouped and ranks > 1 and bool(_setting(*_GROUPS)))


def keys_are_values() -> bool:
    """Whether the loader repeats `k_proj` where the checkpoint has no `v_proj`."""
    return bool(_setting("attention_k_eq_v"))


def reorders_rows(prefix: str) -> bool:
    """Whether the loader takes the first dimension of each of the layer's tensors for its rows."""
    return prefix.endswith(".query_key_value") and _setting("model_type") in ("bloom", "gpt_neox")


def needs_dense_tensors(parts: Sequence[StoredModule]) -> bool:
    """Llama 4's loader permutes the rows of queries and keys, but only under some names."""
    if _setting("model_type") != "llama4_text" or not parts[0].name.endswith(".q_proj"):
        return False
    by_row = (Role.CODES, Role.SCALES, Role.ZEROS)
    return any(
        1 < part.block_rows < part.rows or (role in by_row and leaf not in _LLAMA_4_PERMUTES)
        for part in parts
        for leaf, role in part.leaves.items()
    )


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


def _setting(*keys: str) -> Any:
    model = getattr(get_current_vllm_config_or_none(), "model_config", None)
    text = getattr(model, "hf_text_config", None)
    return next(filter(None, (getattr(text, key, None) for key in keys)), None)
