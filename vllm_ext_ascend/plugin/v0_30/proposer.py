"""Pause the V1 runner's proposers, vLLM's and vllm-ascend's, and catch them up."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch

from vllm_ext_ascend.draft.backlog import Inputs, Pass, to_device
from vllm_ext_ascend.patching import wrap
from vllm_ext_ascend.plugin import drafting
from vllm_ext_ascend.plugin.drafting.pausing import Pausing


def keep_off_v2(original: Callable[[Any], list[str]], config: Any) -> list[str]:
    asked = config.model_config is not None and drafting.used(config)
    return original(config) + ['"draft_length": "auto"'] * asked


class PausingProposer(Pausing):
    KNOWN = ("EagleProposer", "DraftModelProposer")

    def __init__(self, runner: Any) -> None:
        super().__init__(runner, runner.drafter, runner.drafter.draft_attn_groups)
        self._on_ascend = hasattr(self.drafter, "_propose")
        wrap(self.drafter, "_propose" if self._on_ascend else "propose", self._propose)

    def _propose(self, original: Callable[..., torch.Tensor], **step: Any) -> torch.Tensor:
        plan, requests = self.take_plan(), self.runner.input_batch.req_ids
        if not plan.pause:
            for each in self.passes(plan, requests):
                self._fill_cache(original, step | self._arguments(each, step))
            if step["num_speculative_tokens"]:
                return original(**step)
            self._fill_cache(original, step)
        elif self.reads_hidden_states:
            names = ("next_token_ids", "target_positions", "target_hidden_states")
            self.backlog.keep(requests, Inputs(*(step[name].clone() for name in names)))
        self.drafter._last_draft_probs = None
        return torch.empty(len(requests), 0, dtype=torch.int64, device=self.runner.device)

    def _fill_cache(self, propose: Callable[..., object], step: dict[str, Any]) -> None:
        """Asked for no drafts, Ascend's proposer would not run at all."""
        greedy = dataclasses.replace(step["sampling_metadata"], all_greedy=True)
        propose(
            **step | {"num_speculative_tokens": int(self._on_ascend), "sampling_metadata": greedy}
        )

    def _arguments(self, batch: Pass, step: dict[str, Any]) -> dict[str, Any]:
        """Return a pass as the runner would describe it, had the model just read its tokens."""
        inputs, metadata = batch.inputs, self._metadata(batch, step["common_attn_metadata"])
        # For MTP and EAGLE, the proposer shifts the tokens back by one.
        tokens = inputs.next_tokens.roll(1) if inputs.tokens is None else inputs.tokens
        return {
            "target_token_ids": tokens,
            "target_positions": inputs.positions,
            "target_hidden_states": inputs.hidden_states,
            "next_token_ids": inputs.next_tokens[metadata.query_start_loc[1:] - 1],
            "token_indices_to_sample": None,
            "common_attn_metadata": metadata,
            "mm_embed_inputs": None,
            "num_rejected_tokens_gpu": None,
        }

    def _metadata(self, batch: Pass, of_step: Any) -> Any:
        device, counts, table = self.runner.device, batch.starts.diff(), of_step.block_table_tensor
        block_size = self.runner.input_batch.block_table[
            self.groups[0].kv_cache_group_id
        ].block_size
        fields = {
            "query_start_loc": to_device(batch.starts, device),
            "query_start_loc_cpu": batch.starts,
            "seq_lens": to_device(batch.lengths, device),
            "seq_lens_cpu_upper_bound": batch.lengths.clone(),
            "num_reqs": len(counts),
            "num_actual_tokens": batch.size,
            "max_query_len": int(counts.max()),
            "max_seq_len": int(batch.lengths.max()),
            "block_table_tensor": table[batch.rows],
            "slot_mapping": batch.slots(table, block_size).to(of_step.slot_mapping.dtype),
            "positions": batch.inputs.positions.view(-1, batch.size)[0],
            "is_prefilling": torch.zeros(len(counts), dtype=torch.bool),
        }
        if self._on_ascend:
            from vllm_ascend.attention.attention_v1 import AscendAttentionState

            fields |= {
                "attn_state": AscendAttentionState.ChunkedPrefill,
                "seq_lens_cpu": batch.lengths.clone(),
                "_seq_lens_cpu": batch.lengths.clone(),
                "num_computed_tokens_cpu": batch.lengths - counts,
                "num_input_tokens": batch.size,
                "actual_seq_lengths_q": of_step.actual_seq_lengths_q,
                "decode_token_per_req": of_step.decode_token_per_req,
            }
        return type(of_step)(**fields)
