"""The 310P's own attention. Its caches are blocks x (width / 16) x block size x 16."""

import torch

from tests.support.ascend.operators.attention import attention, store
from tests.support.ascend.operators.rotary import rotate


def _npu_paged_attention(query, key_cache, value_cache, out, seq_len=None, **rest):
    ends = (torch.ones(len(query)) if seq_len is None else seq_len).cumsum(0).int().tolist()
    out[: ends[-1]] = attention(
        *(query[: ends[-1]], key_cache.transpose(1, 2), value_cache.transpose(1, 2), ends),
        *(rest["context_lens"].tolist(), rest["block_table"]),
        *(rest["num_kv_heads"], rest["scale_value"]),
    )[0]


def _npu_paged_attention_splitfuse(**arguments):
    _npu_paged_attention(**arguments)


def _npu_flash_attention(query, key, value, seq_len, scale_value, num_kv_heads, out, **_):
    ends = seq_len.cumsum(0).tolist()
    out[:] = attention(query, key, value, ends, ends, None, num_kv_heads, scale_value)[0]


def _npu_flash_attention_unpad(query, key, value, seq_len, scale_value, num_kv_heads, out, **_):
    ends = seq_len.cumsum(0).tolist()
    out[:] = attention(query, key, value, ends, ends, None, num_kv_heads, scale_value, mode=0)[0]


def _npu_reshape_and_cache(key, value, key_cache, value_cache, slot_indices):
    store(key_cache.transpose(1, 2), key, slot_indices)
    store(value_cache.transpose(1, 2), value, slot_indices)


def _npu_rotary_embedding(positions, query, key, width, table, neox):
    for x in (query, key):
        rotate(x.view(len(x), -1, width), *table[positions].chunk(2, -1), neox)


KERNELS = (
    _npu_paged_attention,
    _npu_paged_attention_splitfuse,
    _npu_flash_attention,
    _npu_flash_attention_unpad,
    _npu_reshape_and_cache,
    _npu_rotary_embedding,
)
