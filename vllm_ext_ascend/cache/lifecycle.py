"""Select the int8 cache, and on Ascend take its scales: at start-up, and after each reload."""

import itertools
import weakref
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import torch
from vllm.config import CUDAGraphMode, VllmConfig, get_current_vllm_config_or_none
from vllm.platforms import current_platform

from vllm_ext_ascend import settings
from vllm_ext_ascend.kernels.ascend import int8_cache
from vllm_ext_ascend.layers.device import this_device
from vllm_ext_ascend.logs import logger
from vllm_ext_ascend.planning.int8_cache import cache_dtype, refusal
from vllm_ext_ascend.planning.stored import Stored

_RELOADS = ("reload_weights", "finish_weight_update")
_outdated: weakref.WeakSet[Any] = weakref.WeakSet()


def resolve(config: VllmConfig) -> None:
    """Runs in the front end, if the setting is given."""
    model, drafts = config.model_config, config.speculative_config
    chip = this_device(current_platform.device_name).chip
    stored = Stored(model.hf_text_config.to_dict(), {}, dict)
    flag, method = config.cache_config.cache_dtype, drafts.method if drafts else None
    config.cache_config.cache_dtype = cache_dtype(stored, chip, flag, method)
    parallel = config.parallel_config
    others = {
        "a pooling model": model.runner_type == "pooling",
        "a KV connector": config.kv_transfer_config is not None,
        "context parallelism": parallel.decode_context_parallel_size > 1
        or parallel.prefill_context_parallel_size > 1,
        "--kv-cache-dtype-skip-layers": config.cache_config.kv_cache_dtype_skip_layers,
        "prompts in whole graphs": config.compilation_config.cudagraph_mode == CUDAGraphMode.FULL,
    }
    if chip != "cuda" and (what := next((what for what, found in others.items() if found), None)):
        raise refusal(f"on Ascend it does not work with {what}")


def _is_on(config: VllmConfig | None) -> bool:
    if config is None or config.cache_config.cache_dtype != "int8":
        return False
    return bool((settings.kept(config.model_config.hf_config, "settings") or {}).get("cache"))


def attention_class(original: Callable[[], type], *_: Any) -> type:
    if not _is_on(get_current_vllm_config_or_none()):
        return original()
    from vllm_ext_ascend.cache.attention import Int8Attention

    return Int8Attention


def prepare(worker: Any) -> None:
    for layer in _layers(worker.vllm_config):
        layer.impl.prepare(layer, worker.device)


def _layers(config: VllmConfig) -> Iterator[Any]:
    """A ModelSlim checkpoint gives the vendor's own class to the layers that it has scales for."""
    if not _is_on(config):
        return
    from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
    from vllm.model_executor.layers.mamba.abstract import MambaBase
    from vllm_ascend.attention.attention_v1 import AscendC8AttentionBackendImpl

    from vllm_ext_ascend.cache.attention import Int8Attention

    for name, layer in config.compilation_config.static_forward_context.items():
        if isinstance(layer, AttentionLayerBase) and not isinstance(layer, MambaBase):
            attention = getattr(layer, "impl", None)
            if not isinstance(attention, AscendC8AttentionBackendImpl):
                raise refusal(f"{name} has a kind of attention that C8 does not cover")
            if isinstance(attention, Int8Attention):
                yield layer


def note_call(original: Callable[..., Any], core: Any, method: Any, *args: Any, **kw: Any) -> Any:
    """Codes end with their scales, so running requests are computed again."""
    result = original(core, method, *args, **kw)
    if method in _RELOADS and _is_on(core.vllm_config):
        core.reset_prefix_cache(reset_running_requests=True)
    return result


def outdate(worker: Any) -> None:
    """The pass waits for the next step, since the cache may be asleep."""
    _outdated.add(worker)


def before_step(original: Callable[..., Any], worker: Any, *step: Any, **kwargs: Any) -> Any:
    """Idle data-parallel ranks run a dummy step, and must join the pass."""
    if worker in _outdated and all(each.total_num_scheduled_tokens for each in step[:1]):
        _outdated.remove(worker)
        take_scales(worker)
    return original(worker, *step, **kwargs)


@torch.inference_mode()
def take_scales(worker: Any) -> None:
    """A prompt that comes in one piece does not read the cache, so it needs no scales."""
    config = worker.vllm_config
    if not (layers := list(_layers(config))):
        return
    model, scheduler = config.model_config, config.scheduler_config
    most = scheduler.max_num_scheduled_tokens or scheduler.max_num_batched_tokens
    room = model.max_model_len // 2  # A drafter rests near the limit.
    prompts = int8_cache.sample(model.get_vocab_size(), min(int8_cache.PASS_TOKENS, most, room))
    for layer in layers:
        layer.impl.seen = []
        layer.impl.coding.forget()
    for prompt in prompts:
        _run(worker, prompt)
    for layer in layers:
        seen, layer.impl.seen = layer.impl.seen, None
        if not (seen and layer.impl.coding.fit(*zip(*seen, strict=True))):
            raise refusal(f"{layer.layer_name} gave no finite keys and values to take scales from")
    logger.info("The KV cache holds int8, with scales from %d tokens", sum(map(len, prompts)))


def _run(worker: Any, prompt: list[int]) -> None:
    """No request has anything in the cache yet, so any blocks will do but the null block."""
    from vllm import SamplingParams
    from vllm.v1.core.sched.output import NewRequestData, SchedulerOutput
    from vllm.v1.request import Request
    from vllm.v1.worker.gpu.warmup import _warmup_block_counter

    config, free = worker.vllm_config, itertools.count(1)
    limit = config.model_config.max_model_len
    runner: Any = SimpleNamespace(vllm_config=config, max_model_len=limit, model_state=None)
    count, groups = (
        _warmup_block_counter(runner),
        worker.model_runner.kv_cache_config.kv_cache_groups,
    )
    specs = [getattr(group, "kv_cache_spec", group) for group in groups]  # One object since 0.35.
    blocks = tuple([*itertools.islice(free, count(len(prompt), spec))] for spec in specs)
    request = Request(__name__, prompt, SamplingParams(temperature=0, max_tokens=1), None)
    step, end = SchedulerOutput.make_empty(), SchedulerOutput.make_empty()
    step.scheduled_new_reqs = [NewRequestData.from_request(request, blocks, prompt)]
    step.num_scheduled_tokens = {request.request_id: len(prompt)}
    step.total_num_scheduled_tokens = len(prompt)
    step.num_common_prefix_blocks = [0] * len(specs)
    step.num_spec_tokens_to_schedule = config.num_speculative_tokens
    if worker.execute_model(step) is None:
        worker.sample_tokens(None)
    torch.get_device_module(worker.device).synchronize()  # The next step reuses its buffers.
    end.finished_req_ids = {request.request_id}
    worker.execute_model(end)
