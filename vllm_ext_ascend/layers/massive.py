"""On Ascend, leave massive inputs in 16 bits, in the few converted layers that can get them.

A layer holds the same codes either way, so the choice is made once all weights have arrived, and
again after a reload. An ACL graph keeps the choice under which it was captured.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import distributed, nn
from vllm.config import VllmConfig
from vllm.distributed import get_ep_group, get_tp_group
from vllm.model_executor.layers.fused_moe import RoutedExperts

from vllm_ext_ascend.layers import mlp
from vllm_ext_ascend.logs import logger
from vllm_ext_ascend.weights.massive import THRESHOLD


def after_loading(
    original: Callable[..., nn.Module], loader: Any, vllm_config: VllmConfig, *args: Any, **kw: Any
) -> nn.Module:
    model = original(loader, vllm_config, *args, **kw)
    parallel = vllm_config.parallel_config
    # Replicas share their experts, and load them together unless they can join later.
    shared = parallel.enable_expert_parallel and not parallel.enable_elastic_ep
    _choose(model, get_ep_group if shared else get_tp_group)
    return model


def after_reloading(original: Callable[..., None], model: nn.Module, *args: Any, **kw: Any) -> None:
    """Replicas may be reloaded in turn, so none waits for another."""
    original(model, *args, **kw)
    _choose(model, get_tp_group)


def _choose(model: nn.Module, experts_group: Callable[[], Any]) -> None:
    mlps = list(mlp.watched(model))
    for each in mlps:
        each.finish()
    chosen = _above_the_threshold({each.name: each.peak_gain for each in mlps}, get_tp_group)
    methods: list[Any] = [x.quant_method for x in model.modules() if isinstance(x, RoutedExperts)]
    experts = {x.weights.name: x for x in methods if getattr(x, "peak_gain", None) is not None}
    chosen += _above_the_threshold({n: x.peak_gain for n, x in experts.items()}, experts_group)
    for name, method in experts.items():
        method.leave_unrounded(name in chosen)
    if chosen:
        logger.info(
            "These layers can get massive inputs, which keep 16 bits: %s", ", ".join(chosen)
        )


def _above_the_threshold(gains: dict[str, float], group: Callable[[], Any]) -> list[str]:
    """On any rank of the group."""
    peaks = torch.tensor([*gains.values()], dtype=torch.float32, device="cpu")
    if gains and group().world_size > 1:
        distributed.all_reduce(peaks, distributed.ReduceOp.MAX, group().cpu_group)
    return [name for name, peak in zip(gains, peaks.tolist(), strict=True) if peak > THRESHOLD]
