"""A gauge on vLLM's `/metrics` that is 1 for each of the plugin's active features and kernels."""

import functools
from collections.abc import Awaitable, Callable
from typing import Any

from vllm_ext_ascend import settings
from vllm_ext_ascend.constants import LOADER, METHOD
from vllm_ext_ascend.models import CLASSES
from vllm_ext_ascend.models.wemm import is_wemm
from vllm_ext_ascend.plugin import uses

NAME = "vllm:ext_ascend_active"
_WORKER_METHOD = "ext_ascend_kernels"


def after_worker_init(
    original: Callable[..., None], worker: Any, *args: Any, **kwargs: Any
) -> None:
    original(worker, *args, **kwargs)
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
            _gauge().labels(model, "feature", feature, "").set(1)
        if "draft_head" in features or any(uses.quantizations(config)):
            for chosen in await engine.collective_rpc(_WORKER_METHOD):
                for name, scheme in chosen:
                    _gauge().labels(model, "kernel", name, scheme).set(1)
    return tasks


def _features(config: Any) -> list[str]:
    model = config.model_config
    asked = settings.of(model.hf_config, model.model, model.revision)
    active = {
        "compact_head": asked.compact_head,
        "heads": asked.heads,
        "draft_head": asked.draft_head,
        "draft_vocab": asked.draft_vocab,
        "int8_weights": asked.weights,
        "int8_activations": asked.activations,
        "quantized_weights": {METHOD, LOADER} & uses.quantizations(config),
        "model_class": model.architecture in CLASSES,
        "wemm": is_wemm(model.hf_config.to_dict()),
        "decision_routes": uses.decision_routes(),
    }
    return [feature for feature, on in active.items() if on]


@functools.cache
def _gauge() -> Any:
    from prometheus_client import Gauge

    return Gauge(
        NAME,
        "1 for each feature of vllm-ext-ascend that is on, and each kernel that its workers chose.",
        ["model_name", "kind", "name", "scheme"],
        multiprocess_mode="mostrecent",
    )
