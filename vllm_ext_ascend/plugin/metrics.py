"""Gauges on vLLM's `/metrics`: the active features and kernels, and what drafting achieves."""

import asyncio
import functools
import weakref
from collections.abc import Awaitable, Callable
from typing import Any

from vllm_ext_ascend import settings
from vllm_ext_ascend.constants import LOADER, METHOD
from vllm_ext_ascend.models import CLASSES
from vllm_ext_ascend.models.wemm import is_wemm
from vllm_ext_ascend.plugin import drafting, uses

_WORKER_METHOD = "ext_ascend_kernels"
_GAUGES = {
    "active": ("1 for each feature that is on, and each kernel in use.", "kind", "name", "scheme"),
    "draft_length": ("Drafts a step, as chosen for the present batch size.",),
    "draft_gain": ("Estimated tokens a second at that length, over those with no drafts.",),
    "draft_acceptance": ("Estimated chance of a draft, once the earlier ones passed.", "position"),
}
_REFRESH_SECONDS = 1


def after_worker_init(worker: Any) -> None:
    setattr(worker, _WORKER_METHOD, _kernels)


def _kernels() -> list[tuple[str, str]]:
    from vllm_ext_ascend import kernels

    return sorted({(kernel.name, str(kernel.matmul.scheme)) for kernel in kernels.active()})


async def publish(original: Callable[[Any], Awaitable[Any]], engine: Any) -> Any:
    tasks = await original(engine)
    if not hasattr(engine, "ext_ascend_published"):
        engine.ext_ascend_published = True
        config = engine.vllm_config
        features, model = _features(config), config.model_config.served_model_name
        for feature in features:
            _gauge("active").labels(model, "feature", feature, "").set(1)
        if "draft_head" in features or any(uses.quantizations(config)):
            for chosen in await engine.collective_rpc(_WORKER_METHOD):
                for name, scheme in chosen:
                    _gauge("active").labels(model, "kernel", name, scheme).set(1)
        if "draft_length" in features:
            engine.ext_ascend_watch = asyncio.create_task(_watch_drafts(weakref.ref(engine), model))
    return tasks


async def _watch_drafts(find_engine: Callable[[], Any], model: str) -> None:
    """vLLM's statistics have no room for these, so the engine is asked between its steps."""
    while (engine := find_engine()) is not None and not engine.errored:
        try:
            status = await engine.engine_core.call_utility_async(drafting.ENGINE_METHOD)
        except Exception:  # An engine that is shutting down answers with this bare class.
            return
        del engine
        for name in ("length", "gain"):
            _gauge(f"draft_{name}").labels(model).set(status[name])
        for position, chance in enumerate(status["acceptance"]):
            _gauge("draft_acceptance").labels(model, position).set(chance)
        await asyncio.sleep(_REFRESH_SECONDS)


def _features(config: Any) -> list[str]:
    model = config.model_config
    asked = settings.of(model.hf_config, model.model, model.revision)
    active = {
        "compact_head": asked.compact_head,
        "heads": asked.heads,
        "allow_fitting": asked.allow_fitting,
        **dict.fromkeys(asked.drafting, True),
        "int8_weights": asked.weights,
        "int4_experts": asked.weights == "int4",
        "int8_activations": asked.activations,
        "quantized_weights": {METHOD, LOADER} & uses.quantizations(config),
        "model_class": model.architecture in CLASSES,
        "wemm": is_wemm(model.hf_config.to_dict()),
        "decision_routes": uses.decision_routes(),
    }
    return [feature for feature, on in active.items() if on]


@functools.cache
def _gauge(name: str) -> Any:
    from prometheus_client import Gauge

    text, *labels = _GAUGES[name]
    full = f"vllm:ext_ascend_{name}"
    return Gauge(full, text, ["model_name", *labels], multiprocess_mode="mostrecent")
