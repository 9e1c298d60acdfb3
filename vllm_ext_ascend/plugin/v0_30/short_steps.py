"""Keep a gated delta net right in a step with fewer drafts than usual, as near `max_model_len`.

A step leaves one recurrent state for each of its tokens, and the next must continue from the last
accepted one. In vLLM 0.30 and vllm-ascend 0.30 that holds only while every request has all its
drafts in every step:

- A request with no drafts takes the plain path, which reads the first state.
- Ascend's kernel finds a state by its token's place in the batch, but is handed a table with a
  full row for each request. After one short request, the neighbours get each other's states.
- The CPU's convolution for AMX puts a step's tokens at the end of its state, and reads it from
  the front.
- The V1 runner forgets what was accepted if the request sits a step out.

States need moving only when a request's step is shorter than its last. Other steps do not wait for
the device, which matters when `draft_length` keeps below the most drafts for long.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
from vllm.v1.attention.backends.utils import mamba_get_block_table_tensor

from vllm_ext_ascend.patching import wrap


def after_builder_init(builder: Any) -> None:
    cache = builder.kv_cache_spec
    if len(cache.shapes) == 2 and cache.num_speculative_blocks >= builder.num_spec > 0:
        builder.moves_states = True  # The V1 runner turns it off for steps that need no move.
        builder.supports_update_block_table = False  # Which would reuse another group's `build`.
        wrap(builder, "build", functools.partial(_build, builder))


def _build(
    builder: Any,
    original: Callable[..., Any],
    common_prefix_len: int,
    common_attn_metadata: Any,
    num_accepted_tokens: torch.Tensor | None = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    batch, accepted = common_attn_metadata, num_accepted_tokens
    lengths = batch.query_start_loc_cpu.diff().tolist()
    short = [row for row, length in enumerate(lengths) if 0 < length <= builder.num_spec]
    if not short or accepted is None:
        return original(common_prefix_len, batch, accepted, *args, **kwargs)
    known = builder.vllm_config.compilation_config.static_forward_context
    layers = [known[name] for name in builder.layer_names]
    by_token = getattr(layers[0], "_forward_core", wrap).__module__ == "vllm_ascend.ops.gdn"
    counts = accepted.tolist() if builder.moves_states else []
    if behind := [row for row in short if row < len(counts) and counts[row] > 1]:
        mode = builder.vllm_config.cache_config.mamba_cache_mode
        slots = mamba_get_block_table_tensor(
            batch.block_table_tensor, batch.seq_lens, builder.kv_cache_spec, mode
        )
        for row in behind:
            _move_to_front(layers, slots[row, : counts[row]].tolist())
            counts[row] = 1
        accepted = accepted.new_tensor(counts)
    metadata = original(common_prefix_len, batch, accepted, *args, **kwargs)
    if by_token and metadata.num_spec_decodes:
        # The convolution keeps its own reference to the table.
        metadata.spec_state_indices_tensor = _by_token(metadata, set(lengths) - {0})
    return metadata


def _move_to_front(layers: list[Any], slots: list[int]) -> None:
    """Leave a request's states as if its last step had been one token. `slots` were accepted."""
    first, shift = slots[0], len(slots) - 1
    for layer in layers:
        convolution, recurrent = layer.kv_cache
        recurrent[first] = recurrent[slots[-1]]
        history = convolution[first].T if is_conv_state_dim_first() else convolution[first]
        history[:-shift] = history[shift:].clone()


def _by_token(metadata: Any, all_lengths: set[int]) -> torch.Tensor:
    table = metadata.spec_state_indices_tensor
    if len(all_lengths) == 1:
        return table[: metadata.num_spec_decodes, : max(all_lengths)].flatten().contiguous()
    lengths = metadata.spec_query_start_loc.diff().tolist()
    return torch.cat([row[:length] for row, length in zip(table, lengths, strict=False)])


def convolve(
    original: Callable[..., torch.Tensor],
    x: torch.Tensor,
    conv_states: torch.Tensor,
    *args: Any,
    **kwargs: Any,
) -> torch.Tensor:
    """Fill a step of drafts up with zeros. The convolution is causal, so they change no output."""
    if x.ndim != 3 or kwargs.get("num_accepted_tokens") is None:
        return original(x, conv_states, *args, **kwargs)
    # The kernel is four wide, so the state holds two columns besides a full step's.
    full = functional.pad(x, (0, 0, 0, conv_states.shape[2] - 2 - x.shape[1]))
    return original(full, conv_states, *args, **kwargs)[:, : x.shape[1]].contiguous()


def after_runner_init(runner: Any) -> None:
    if runner.speculative_config and runner.model_config.is_hybrid:
        counts = _AcceptedCounts(runner)
        wrap(runner, "_update_states", counts.remember)
        wrap(runner, "_prepare_inputs", counts.restore)
        wrap(runner, "_build_attention_metadata", counts.hand_over)


class _AcceptedCounts:
    """Gets the number of accepted tokens to the builder in every step, as the V2 runner does."""

    def __init__(self, runner: Any) -> None:
        self.runner = runner
        self.resting: dict[str, int] = {}
        self.drafts: dict[str, int] = {}  # In each request's last step.
        self.shortened = True

    @property
    def builders(self) -> list[Any]:
        groups = (group for groups in self.runner.attn_groups for group in groups)
        builders = (group.get_metadata_builder() for group in groups)
        return [builder for builder in builders if hasattr(builder, "moves_states")]

    def remember(self, original: Callable[..., Any], step: Any) -> Any:
        runner, rows = self.runner, self.runner.input_batch.req_id_to_index
        leaving = rows.keys() - step.num_scheduled_tokens.keys() - step.finished_req_ids
        if leaving and self.builders:
            runner.num_accepted_tokens_event.synchronize()
            counts = runner.input_batch.num_accepted_tokens_cpu
            if runner.use_async_scheduling and hasattr(runner, "_sync_num_accepted_tokens"):
                counts = runner.num_accepted_tokens.np  # Where Ascend's runner has them then.
            self.resting |= {request: int(counts[rows[request]]) for request in leaving}
        for request in (*step.finished_req_ids, *step.scheduled_cached_reqs.resumed_req_ids):
            self.resting.pop(request, None)
            self.drafts.pop(request, None)
        drafts = step.scheduled_spec_decode_tokens
        counts = {request: len(drafts.get(request, ())) for request in step.num_scheduled_tokens}
        self.shortened = any(count < self.drafts.get(name, 0) for name, count in counts.items())
        self.drafts |= counts
        for builder in self.builders:
            builder.moves_states = self.shortened
        return original(step)

    def restore(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        inputs = original(*args, **kwargs)
        batch, accepted = self.runner.input_batch, self.runner.num_accepted_tokens
        for request in self.resting.keys() & batch.req_id_to_index.keys():
            row, count = batch.req_id_to_index[request], self.resting.pop(request)
            accepted.gpu[row] = accepted.np[row] = batch.num_accepted_tokens_cpu[row] = count
        return inputs

    def hand_over(self, original: Callable[..., Any], **options: Any) -> Any:
        runner = self.runner
        real = options.get("logits_indices") is not None
        if real and not options["use_spec_decode"] and self.shortened and self.builders:
            accepted = runner.num_accepted_tokens.gpu[: options["num_reqs"]]
            if max(accepted.tolist()) > 1:
                runner.num_decode_draft_tokens.np.fill(-1)
                options["use_spec_decode"] = True
        return original(**options)
