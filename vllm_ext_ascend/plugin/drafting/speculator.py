"""Pause the V2 runner's speculators, and catch them up."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from vllm.platforms import current_platform
from vllm.v1.worker.gpu import attn_utils

from vllm_ext_ascend.draft.backlog import Inputs, Pass, to_device
from vllm_ext_ascend.patching import wrap
from vllm_ext_ascend.plugin.drafting.pausing import Pausing


class PausingSpeculator(Pausing):
    KNOWN = ("EagleSpeculator", "MTPSpeculator", "StandaloneARSpeculator")

    def __init__(self, runner: Any) -> None:
        groups = [group for groups in runner.speculator.attn_groups for group in groups]
        super().__init__(runner, runner.speculator, groups)
        wrap(self.drafter, "propose", self._propose)

    def _propose(
        self,
        original: Callable[..., torch.Tensor],
        batch: Any,
        metadata: Any,
        slots: Any,
        hidden_states: torch.Tensor,
        aux_hidden_states: list[torch.Tensor] | None,
        *args: Any,
        **kwargs: Any,
    ) -> torch.Tensor:
        plan, count = self.take_plan(), batch.num_reqs
        if not plan.pause:
            for each in self.passes(plan, batch.req_ids):
                self._catch_up(each, combine=bool(aux_hidden_states))
            return original(
                batch, metadata, slots, hidden_states, aux_hidden_states, *args, **kwargs
            )
        if self.reads_hidden_states:
            sampled = self.runner.req_states.last_sampled_tokens[batch.idx_mapping].flatten()
            states = torch.cat([each[:count] for each in aux_hidden_states or [hidden_states]], -1)
            self.backlog.keep(
                batch.req_ids, Inputs(sampled, batch.positions[:count].clone(), states)
            )
        return self.drafter.draft_tokens[:count]  # The runner blanks those past the length.

    def _catch_up(self, batch: Pass, combine: bool) -> None:
        """It runs without graphs, on the buffers that the step's own pass fills again."""
        drafter, inputs, size = self.drafter, batch.inputs, batch.size
        tables, group = drafter.block_tables, self.groups[0].kv_cache_group_id
        table = tables.input_block_tables[group]
        slots = batch.slots(table, tables.block_sizes[group]).to(tables.slot_mappings.dtype)
        slots = slots.expand(tables.num_kv_cache_groups, -1)  # The other groups' are not read.
        metadata = _builder()(
            attn_groups=drafter.attn_groups,
            num_reqs=len(batch.lengths),
            num_tokens=size,
            query_start_loc_gpu=to_device(batch.starts, drafter.device),
            query_start_loc_cpu=batch.starts,
            max_query_len=int(batch.starts.diff().max()),
            seq_lens=to_device(batch.lengths, drafter.device),
            max_seq_len=int(batch.lengths.max()),
            block_tables=[table[batch.rows]] * tables.num_kv_cache_groups,
            slot_mappings=slots,
            kv_cache_config=drafter.kv_cache_config,
            seq_lens_cpu_upper_bound=batch.lengths,
            positions=inputs.positions,
            is_prefilling=torch.zeros(len(batch.lengths), dtype=torch.bool),
        )
        by_layer = attn_utils.build_slot_mappings_by_layer(slots, drafter.kv_cache_config)
        drafter._prepare_eplb_forward(size)
        if (states := inputs.hidden_states) is None:
            drafter._run_model(inputs.tokens, inputs.positions, metadata, by_layer, None)
            return
        drafter.input_buffers.input_ids[:size] = inputs.next_tokens
        drafter.input_buffers.positions[:size] = inputs.positions
        drafter.hidden_states[:size] = (
            drafter.model.combine_hidden_states(states) if combine else states
        )
        drafter._run_model(size, metadata, by_layer, None)


def _builder() -> Callable[..., dict[str, Any]]:
    if current_platform.device_name != "npu":
        return attn_utils.build_attn_metadata
    from vllm_ascend.attention.attention_v1 import AscendAttentionState
    from vllm_ascend.worker.v2.attn_utils import build_attn_metadata

    return functools.partial(build_attn_metadata, attn_state=AscendAttentionState.ChunkedPrefill)
