"""vllm-ascend's C8 attention, fed with rotated heads and with scales that no checkpoint holds."""

import copy
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from vllm.v1.attention.backend import AttentionType
from vllm_ascend.ascend_forward_context import _EXTRA_CTX
from vllm_ascend.attention.attention_v1 import AscendAttentionState, AscendC8AttentionBackendImpl
from vllm_ascend.device.device_op import DeviceOperator

from vllm_ext_ascend.cache import batches
from vllm_ext_ascend.cache.batches import Rows
from vllm_ext_ascend.kernels.ascend import int8_cache
from vllm_ext_ascend.planning.int8_cache import refusal


class Int8Attention(AscendC8AttentionBackendImpl):
    """While `seen` is a list, it gets the keys and values of each new prompt."""

    kv_cache_dtype: torch.dtype
    coding: int8_cache.Coding
    seen: list[tuple[Tensor, ...]] | None = None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        # The vendor's constructor takes int8 only with a ModelSlim checkpoint's scales.
        super().__init__(*(("auto" if each == "int8" else each) for each in args), **kwargs)
        self.dtype, self.kv_cache_dtype = self.kv_cache_dtype, torch.int8
        self.enable_c8_quant = True
        # CANN reads its faster layout only for such heads.
        self._in_nz = self.head_size == 128 and self.dtype == torch.bfloat16
        lacking = {
            "a sliding window": self.sliding_window is not None,
            "attention sinks": self.sinks is not None,
            "ALiBi": self.alibi_slopes is not None,
            "layers that share a cache": self.kv_sharing_target_layer_name is not None,
            "attention that is not causal": self.attn_type != AttentionType.DECODER,
            "this VLLM_KV_CACHE_LAYOUT": self.use_bnsd_kv_cache,
        }
        if what := next((what for what, found in lacking.items() if found), None):
            raise refusal(f"vllm-ascend's int8 attention does not take {what}")

    def prepare(self, layer: Any, device: torch.device) -> None:
        self.coding = int8_cache.Coding(self.num_kv_heads, self.head_size, self.dtype, device)
        layer._c8_k_aq_scale_nz_bnsd, layer._c8_v_aq_scale_nz_bnsd = self.coding.scales

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Sequence[Tensor],
        batch: Any,
        output: Tensor,
        **_: Any,
    ) -> Tensor:
        if batch is None:
            return output.fill_(0)
        self._layer_name, (self.key_cache, self.value_cache) = layer.layer_name, kv_cache[:2]
        new = batch.attn_state == AscendAttentionState.PrefillNoCache
        if new and self.seen is not None:
            self.seen.append(tuple(x[: batch.num_actual_tokens].clone() for x in (key, value)))
        query, (key, value) = self.coding.query(query), self.coding.stored(key, value)
        self._write(self.coding.codes(key, value), batch.slot_mapping[: batch.num_actual_tokens])
        rows = Rows(batch.actual_seq_lengths_q, batch.seq_lens_list, batch.block_tables)
        if _EXTRA_CTX.capturing:
            self.full_graph_fia(query, key, value, _for_capture(batch), output, layer)
        elif new:
            self._attend_to_prompts(query, (key, value), rows, 0, batch.attn_mask, output)
        else:
            short, tokens = batches.by_token(rows, batches.SHORT)
            if tokens.seq_lens_list:
                self._forward_c8_decode(query, tokens, output, layer)
            if short < len(rows.actual_seq_lengths_q):
                self._attend_to_prompts(query, (key, value), rows, short, batch.attn_mask, output)
        self.coding.restore(output)
        return output

    def _nz_5d_view(self, cache: Tensor, block_size: int) -> Tensor:
        return super()._nz_5d_view(cache, block_size) if self._in_nz else cache.flatten(2)

    def _write(self, codes: list[Tensor], slots: Tensor) -> None:
        codes, caches = [x[: len(slots)] for x in codes], (self.key_cache, self.value_cache)
        if self._in_nz:
            int8_cache.write_nz(codes, [self._nz_5d_view(x, x.shape[1]) for x in caches], slots)
        else:
            DeviceOperator.reshape_and_cache(*codes, *caches, slots)

    def _attend_to_prompts(
        self,
        query: Tensor,
        stored: tuple[Tensor, Tensor],
        rows: Rows,
        first: int,
        mask: Tensor,
        output: Tensor,
    ) -> None:
        """No operator takes many queries on codes, so a prompt's cached part is decoded.

        The vendor decodes whole block tables at once, which can take more memory than the cache.
        """
        starts, sizes = [0, *rows.actual_seq_lengths_q], rows.sizes
        lengths = [*map(max, rows.seq_lens_list, sizes)]  # Padding has no length.
        most = self.vllm_config.model_config.max_model_len
        for group in batches.prompt_groups(lengths, first, most):
            own = slice(starts[group.start], starts[group.stop])
            if lengths[group] == sizes[group]:
                key, value = (x[own] for x in stored)
            else:
                key, value = self._read(rows.block_tables[group], lengths[group])
            ends = [*itertools.accumulate(sizes[group])], [*itertools.accumulate(lengths[group])]
            output[own] = int8_cache.attend_to_prompts(
                query[own], key, value, ends, mask, self.scale
            )

    def _read(self, table: Tensor, lengths: list[int]) -> list[Tensor]:
        size = self.key_cache.shape[1]
        counts = [-(-length // size) for length in lengths]
        blocks = torch.cat([table[row, :count] for row, count in enumerate(counts)])
        found = []
        for cache in (self.key_cache, self.value_cache):
            if self._in_nz:
                pages = self._nz_5d_view(cache, size).index_select(0, blocks).permute(0, 3, 1, 2, 4)
            else:
                pages = cache.index_select(0, blocks)
            prompts = pages.reshape(-1, *cache.shape[2:]).split([n * size for n in counts])
            found.append(torch.cat([x[:n] for x, n in zip(prompts, lengths, strict=True)]))
        return self.coding.decoded(*found)


def _for_capture(batch: Any) -> Any:
    """Only the shapes count, since each replay is given its own rows."""
    batch, count = copy.copy(batch), batch.actual_seq_lengths_q[-1]
    batch.actual_seq_lengths_q = list(range(1, count + 1))
    batch.seq_lens_list = [max(batch.seq_lens_list)] * count
    batch.block_tables = batch.block_tables.new_zeros(count, batch.block_tables.shape[1])
    return batch
