"""Start every request from an empty state in a gated delta net, and feed it only its own tokens.

With drafts, vLLM pads a prompt of one token like a decoding step, and the V2 runner then reads the
padding into the state. Before 0.35 such a prompt also continues from whatever state the slot's last
owner left, with or without drafts.
"""

import functools
from collections.abc import Callable
from typing import Any

from vllm_ext_ascend.patching import wrap


def unpad(original: Callable[..., None], scheduler: Any, scheduler_output: Any) -> None:
    step = scheduler_output
    if scheduler.has_mamba_layers:
        for name in list(step.scheduled_spec_decode_tokens):
            if scheduler.requests[name].num_computed_tokens == 0:
                padding = len(step.scheduled_spec_decode_tokens.pop(name))
                step.num_scheduled_tokens[name] -= padding
                step.total_num_scheduled_tokens -= padding
    original(scheduler, step)


def after_builder_init(builder: Any) -> None:
    builder.supports_update_block_table = False  # Which would skip `build` for most cache groups.
    wrap(builder, "build", functools.partial(_build, builder))


def _build(
    builder: Any,
    original: Callable[..., Any],
    common_prefix_len: int,
    common_attn_metadata: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    batch = common_attn_metadata
    if batch.is_prefilling is not None and batch.is_prefilling.any():
        _clear_first_states(builder, batch)
    return original(common_prefix_len, batch, *args, **kwargs)


def _clear_first_states(builder: Any, batch: Any) -> None:
    """Only a prompt as short as a decoding step makes the host read from the device."""
    layers = builder.vllm_config.compilation_config.static_forward_context
    steps = zip(
        batch.query_start_loc_cpu.diff().tolist(), batch.is_prefilling.tolist(), strict=False
    )
    for row, (length, prefilling) in enumerate(steps):
        first = prefilling and 0 < length <= 1 + builder.num_spec and batch.seq_lens[row] == length
        if first and (slot := int(batch.block_table_tensor[row, 0])) >= 0:
            for name in builder.layer_names:
                for state in layers[name].kv_cache:
                    state[slot].zero_()
