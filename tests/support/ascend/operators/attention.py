"""Paged attention and its cache. Tensors are tokens x heads x width."""

import torch

from tests.support.ascend.operators import int8_attention
from tests.support.ascend.operators.named import operator
from tests.support.npu_double import HALF, require

CAUSAL, SLIDING = 3, 4


def store(cache, rows, slots):
    slots = slots.flatten().long()
    kept, size = slots >= 0, cache.shape[1]
    rows = rows.reshape(len(slots), *cache.shape[2:])
    cache[slots[kept] // size, slots[kept] % size] = rows[kept]


def _attend(q, k, v, scale, mode, window, sinks=None):
    """The causal mask is aligned with the last key. A sink is one more score, with no value."""
    q, k, v = (x.float().transpose(0, 1) for x in (q, k, v))
    k, v = (x.repeat_interleave(len(q) // len(x), 0) for x in (k, v))
    scores = q @ k.mT * scale
    back = torch.arange(k.shape[1] - q.shape[1], k.shape[1])[:, None] - torch.arange(k.shape[1])
    if mode in (CAUSAL, SLIDING):
        scores.masked_fill_(back < 0, -torch.inf)
    if mode == SLIDING:
        scores.masked_fill_(back > window, -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.float()[:, None, None].expand(-1, q.shape[1], 1)], -1)
    shares = scores.softmax(-1).nan_to_num()[..., : k.shape[1]]
    return (shares @ v).transpose(0, 1), scores.logsumexp(-1).T[..., None]


def attention(
    q,
    k,
    v,
    ends,
    lengths,
    table,
    kv_heads,
    scale,
    mode=CAUSAL,
    window=None,
    ropes=(None, None),
    sinks=None,
):
    """With a block table the keys' lengths are plain; without one they are cumulative."""
    require(q.dtype in HALF and q.dtype == k.dtype == v.dtype, "attention takes 16-bit floats")
    require(ends[-1] == len(q), "the last query length must be T")
    q_rope, k_rope = ropes

    def rows(x, i):
        if table is None:
            return x[[0, *lengths][i] : lengths[i]]
        x = x[table[i, : -(-lengths[i] // x.shape[1])].long()].flatten(0, 1)[: lengths[i]]
        return x.reshape(len(x), kv_heads, x.shape[1:].numel() // kv_heads)

    if q_rope is not None:
        q = torch.cat([q, q_rope], -1)
    results = []
    for i, (start, end) in enumerate(zip([0, *ends], ends, strict=False)):
        keys = torch.cat([rows(x, i) for x in (k, k_rope) if x is not None], -1)
        results.append(_attend(q[start:end], keys, rows(v, i), scale, mode, window, sinks))
    out, log_sums = map(torch.cat, zip(*results, strict=True))
    return out.to(q.dtype), log_sums


def with_sinks(query, key, value, learnable_sink, atten_mask, sparse_mode, **rest):
    """The TND layout of `npu_fused_infer_attention_score_v2`, by CANN's page on its V4."""
    heads, width = query.shape[1:]
    require(heads == rest["num_query_heads"], "num_query_heads must be the query's N")
    require(width in (64, 128), "a sink needs values of 64 or 128")
    require(learnable_sink.dtype in HALF and learnable_sink.shape == (heads,), "a sink a head")
    require(sparse_mode in (CAUSAL, SLIDING) and not rest["next_tokens"], "not in the double")
    require(atten_mask is not None and atten_mask.shape[-2:] == (2048, 2048), "atten_mask")
    return attention(
        *(query, key, value, rest["actual_seq_qlen"], rest["actual_seq_kvlen"]),
        *(rest["block_table"], rest["num_key_value_heads"], rest["softmax_scale"], sparse_mode),
        window=rest["pre_tokens"],
        sinks=learnable_sink,
    )


@operator
def npu_scatter_pa_kv_cache(key, value, key_cache, value_cache, slot_mapping, cache_mode, **_):
    write = {"Norm": store, "PA_NZ": int8_attention.store_nz}[cache_mode]
    write(key_cache, key, slot_mapping)
    write(value_cache, value, slot_mapping)


@operator
def npu_fused_infer_attention_score(query, key, value, input_layout, block_table, **rest):
    if key.dtype == torch.int8:
        rest["input_layout"] = input_layout
        rows, *paged = int8_attention.attention_on_codes(query, key, value, block_table, rest)
        out, sums = attention(rows, *paged, rest["num_key_value_heads"], rest["scale"])
        return out[:, :, None], sums
    require(input_layout == "TND", f"layout {input_layout} is not in the double")
    return attention(
        *(query, key, value, rest["actual_seq_lengths"], rest["actual_seq_lengths_kv"]),
        *(block_table, rest["num_key_value_heads"], rest["scale"], rest["sparse_mode"]),
        window=rest["pre_tokens"],
        ropes=(rest["query_rope"], rest["key_rope"]),
    )
