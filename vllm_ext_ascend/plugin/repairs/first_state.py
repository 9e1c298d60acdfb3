"""Start every request from an empty state in a gated delta net.

vLLM takes a prompt of one token for a decoding step, and with drafts even pads it like one. Such a
step continues from whatever state the slot's last owner left.
"""

import functools
from collections.abc import Callable
from typing import Any

from vllm.v1.attention.backends.utils import mamba_get_block_table_tensor

from vllm_ext_ascend.patching import wrap


def after_builder_init(
    original: Callable[..., None], builder: Any, *args: Any, **kwargs: Any
) -> None:
    original(builder, *args, **kwargs)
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
    steps = zip(
        batch.query_start_loc_cpu.diff().tolist(), batch.is_prefilling.tolist(), strict=False
    )
    for row, (length, prefilling) in enumerate(steps):
        if prefilling and 0 < length <= 1 + builder.num_spec and batch.seq_lens[row] == length:
            config = builder.vllm_config
            slots = mamba_get_block_table_tensor(
                *(batch.block_table_tensor, batch.seq_lens, builder.kv_cache_spec),
                config.cache_config.mamba_cache_mode,
            )
            if (slot := int(slots[row, 0])) >= 0:
                for name in builder.layer_names:
                    for state in config.compilation_config.static_forward_context[name].kv_cache:
                        state[slot].zero_()
