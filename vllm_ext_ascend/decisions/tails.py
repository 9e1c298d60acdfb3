"""Let a decision's requests share the last, unfilled block of a prompt.

vLLM caches whole blocks, which are 128 tokens on a CPU and on Ascend, so each option would compute
the end of its prompt again. For recurrent models vLLM can already resume within a block, from a
private copy of it. These wrappers, which run in the scheduler, offer it such blocks for attention.
A request that does not ask for that is left alone.
"""

import hashlib
from collections.abc import Callable
from typing import Any

from vllm.config import VllmConfig
from vllm.platforms import current_platform
from vllm.v1.core.kv_cache_utils import make_block_hash_with_group_id
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager

from vllm_ext_ascend.plugin import versions

# Keys of `SamplingParams.extra_args`: cache this prompt to its very end; and the lengths,
# longest first, at which earlier prompts that were so cached end within this one.
KEEP, RESUME = "ext_ascend_keep", "ext_ascend_resume"
_COPIES = "ext_ascend_copies_blocks"


def available(config: VllmConfig) -> bool:
    """Whether it is worth asking. The scheduler has the last word, and answers do not change."""
    model, speculative, parallel = (
        config.model_config,
        config.speculative_config,
        config.parallel_config,
    )
    return bool(
        config.cache_config.enable_prefix_caching
        and not (model.is_hybrid or model.is_attention_free or model.use_mla)
        and not model.get_sliding_window()
        and not (speculative and versions.drafts_from_hidden_states(speculative))
        and not (config.kv_transfer_config or config.kv_events_config)
        and parallel.decode_context_parallel_size == parallel.prefill_context_parallel_size == 1
        and parallel.data_parallel_size == 1  # Or the next request may go to another engine.
        and not _is_310p()
    )


def _is_310p() -> bool:
    """Its cache is in a private format, whose blocks vllm-ascend's V1 runner copies as views."""
    if current_platform.device_type != "npu":
        return False
    from vllm_ascend.device.device_config import is_310p  # By its build, so no device is opened.

    return is_310p()


def note_copying(original: Callable[..., Any], manager: Any) -> Any:
    setattr(manager, _COPIES, True)
    return original(manager)


def keep(original: Callable[..., None], manager: Any, request: Any) -> None:
    if _argument(request, KEEP) and request.num_output_tokens and (size := _block_size(manager)):
        length = request.num_prompt_tokens
        blocks = manager.get_blocks(request.request_id).blocks[0]
        if length % size and length // size < len(blocks):
            key = make_block_hash_with_group_id(_digest(request, length, size), 0)
            # The pool then evicts and resets it like any other cached block.
            manager.block_pool._insert_block_hash(key, blocks[length // size], length)
    original(manager, request)


def resume(
    original: Callable[..., Any], manager: Any, request: Any, *args: Any, **kwargs: Any
) -> Any:
    found = original(manager, request, *args, **kwargs)
    lengths = _argument(request, RESUME)
    if not isinstance(lengths, list) or not manager.prefix_cache_lookup_enabled(request):
        return found
    blocks, cached, *rest = found
    size = _block_size(manager)
    for length in lengths:
        if type(length) is int and cached < length < min(cached + size, request.num_prompt_tokens):
            tail = manager.block_pool.get_cached_block(_digest(request, length, size), [0])
            if tail:
                return manager.create_kv_cache_blocks(([*blocks.blocks[0], *tail],)), length, *rest
    return found


def _argument(request: Any, key: str) -> Any:
    params = request.sampling_params
    if params is None or not params.extra_args:
        return None
    # Only then do the tokens say what a block holds.
    plain = not request.mm_features and request.prompt_embeds is None
    return params.extra_args.get(key) if plain else None


def _block_size(manager: Any) -> int:
    """Return 0 unless every layer has plain attention, and the scheduler has blocks copied."""
    first, *others = manager.coordinator.single_type_managers
    group = manager.kv_cache_config.kv_cache_groups[0]
    plain = (
        not others and type(first) is FullAttentionManager and versions.is_plain_attention(group)
    )
    alone = first.block_size == manager.block_pool.hash_block_size
    usable = plain and alone and manager.enable_caching and hasattr(manager, _COPIES)
    return first.block_size if usable else 0


def _digest(request: Any, length: int, size: int) -> bytes:
    whole, lora = length // size, request.lora_request
    content = (
        request.block_hashes[whole - 1] if whole else None,
        list(request.prompt_token_ids[whole * size : length]),
        lora and (lora.lora_name, lora.lora_int_id, lora.lora_path),
        request.cache_salt,
    )
    return hashlib.sha256(repr(content).encode()).digest()
