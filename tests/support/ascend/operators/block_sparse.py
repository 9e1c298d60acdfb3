"""Attention over the blocks of keys that an indexer chose, for Qwen4Exp and MiniMax-M3.

These follow vllm-ascend's calls, its notes on them and its tests' references, for 16-bit caches.
"""

import itertools

import torch

from tests.support.ascend.operators.packaged import NN, TRANSFORMER, packaged
from tests.support.npu_double import HALF, require

PAGE = 128
_CAUSAL, _BY_UNION = 1, 3
_ATTENTION = "attention.generic_block_sparse_attention"


def requests(starts, lengths, rows):
    """Yield the index, the rows of queries and the count of keys of each request that has both."""
    require(len(starts) == len(lengths) + 1, "one more boundary than there are requests")
    require(starts[0] == 0 and starts[-1] <= rows, "the boundaries must lie within the queries")
    for index, (start, end) in enumerate(itertools.pairwise(starts.tolist())):
        require(start <= end, "the boundaries must not fall")
        if start < end and lengths[index] > 0:
            yield index, range(start, end), int(lengths[index])


def paged(cache, pages, length):
    """Return a request's entries from pages x entries x heads x width."""
    pages = pages[: -(-length // cache.shape[1])]
    require(len(pages) * cache.shape[1] >= length, "the block table is too short")
    require(((pages >= 0) & (pages < len(cache))).all(), "a page lies outside the cache")
    return cache[pages.long()].flatten(0, 1)[:length].float()


def schedule(*numbers):
    """A real one divides the work among the cores. This one holds what it was made for."""
    return torch.tensor([*numbers, *[0] * (1024 - len(numbers))], dtype=torch.int32)


def _chosen(blocks, count, size, visible, with_tail):
    """Return which of a query's visible keys it attends to."""
    blocks = blocks[:count]
    blocks = blocks[blocks >= 0]
    require(len(blocks.unique()) == len(blocks), "a block is chosen twice")
    require((blocks * size < visible).all(), "a chosen block lies after the query")
    of_key = torch.arange(max(visible, 0)) // size
    return torch.isin(of_key, blocks) | (with_tail & (of_key == visible // size))


def _check_choice(blocks, counts):
    require(blocks.dtype == counts.dtype == torch.int32, "blocks and counts must be int32")
    require(blocks.ndim == 3 and blocks.shape[:2] == counts.shape, "one count for a row of blocks")
    require(blocks.is_contiguous() and counts.is_contiguous(), "blocks must be contiguous")


def _unite(blocks, counts, starts, lengths, size, rows, with_tail, capacity):
    """The form of the real mask is not published. Only the attention below reads this one."""
    _check_choice(blocks, counts)
    require(len(blocks) == 1, "a union is for one head of keys")
    united = []
    for _, queries, length in requests(starts, lengths, blocks.shape[1]):
        seen = torch.zeros(len(queries), -(-length // size) * size, dtype=torch.bool)
        for place, row in enumerate(queries):
            visible = length - len(queries) + place + 1
            seen[place, :visible] = _chosen(
                blocks[0, row], counts[0, row], size, visible, with_tail
            )
        united += seen.unflatten(1, (-1, size)).split(rows)
    union = torch.full((1, len(united), capacity), -1, dtype=torch.int32)
    mask = torch.zeros(*union.shape, rows, size, dtype=torch.bool)
    for group, seen in enumerate(united):
        used = seen.any(2).any(0).nonzero()[:, 0]
        union[0, group, : len(used)] = used
        mask[0, group, : len(used), : len(seen)] = seen[:, used].transpose(0, 1)
    return union, (union >= 0).sum(-1, dtype=torch.int32), mask


@packaged(NN, "index.union_sparse_gen")
def union_sparse_gen(
    blocks, counts, *, cu_sqlen_q, seq_used_kv, max_q_seqlen, max_kv_seqlen, block_shape,
    union_size, mask_type, residual_block_mode, is_input_idx_sorted,
):  # fmt: skip
    require(mask_type == 1 and block_shape[0] == 1, "the double knows causal rows only")
    require(not is_input_idx_sorted, "the double does not check the order here")
    if cu_sqlen_q is None:
        cu_sqlen_q = torch.arange(0, blocks.shape[1] + 1, max_q_seqlen)
    if seq_used_kv is None:
        seq_used_kv = torch.full((len(cu_sqlen_q) - 1,), max_kv_seqlen)
    size, tail = block_shape[1], bool(residual_block_mode)
    capacity = min(union_size * (blocks.shape[2] + tail), -(-int(seq_used_kv.max()) // size))
    return _unite(blocks, counts, cu_sqlen_q, seq_used_kv, size, union_size, tail, capacity)


@packaged(NN)
def union_sparse_gen_launch(
    blocks, counts, cu_seqlens_q, cu_seqlens_kv, seqused_q, seqused_kv, *, block_shape, union_size,
    mask_type, max_q_seqlen, max_kv_seqlen, layout_sparse_pattern, is_input_idx_sorted,
    residual_block_mode, totalq_union_num, max_logical_blocks,
):  # fmt: skip
    require(cu_seqlens_kv is None and seqused_q is None, "the double knows paged keys only")
    require((mask_type, block_shape[0], layout_sparse_pattern) == (1, 1, 4), "causal rows only")
    require(cu_seqlens_q.diff().max() <= max_q_seqlen, "more queries than max_q_seqlen")
    require(seqused_kv.max() <= max_kv_seqlen, "more keys than max_kv_seqlen")
    rising = (blocks.diff() > 0) | (torch.arange(1, blocks.shape[2]) >= counts[..., None])
    require(rising.all() or not is_input_idx_sorted, "the blocks are not sorted")
    size, tail = block_shape[1], bool(residual_block_mode)
    capacity = min(union_size * (blocks.shape[2] + tail), max_logical_blocks)
    result = _unite(blocks, counts, cu_seqlens_q, seqused_kv, size, union_size, tail, capacity)
    require(result[0].shape[1] == totalq_union_num, "totalq_union_num is not the count of unions")
    return result


def _attention_schedule(
    heads, block_shape, *, layout_q, layout_kv, mask_mode, quant_mode, softmax_precision,
    layout_sparse_pattern=4, win_left=-1, win_right=-1, residual_block_mode=0,
    is_consistent_topk=False, cu_seqlens_q, seqused_kv, cu_seqlens_kv=None, seqused_q=None,
):  # fmt: skip
    require(layout_q == "TND" and layout_kv in ("PA_BBND", "PA_BNBD"), "packed queries and pages")
    require(cu_seqlens_kv is None and seqused_q is None, "the double knows paged keys only")
    require((win_left, win_right, quant_mode) == (-1, -1, 0), "no window, and 16 bits only")
    require(layout_sparse_pattern == 4 and not is_consistent_topk, "blocks come by head and row")
    require(cu_seqlens_q.dtype == torch.int64, "cu_seqlens_q must be int64")
    require(seqused_kv.dtype == torch.int32, "seqused_kv must be int32")
    require(heads[0] % heads[1] == 0, "heads of queries must divide among the heads of keys")
    if mask_mode == _BY_UNION:
        require(heads[0] <= 16 * heads[1], "a union takes at most 16 heads for a head of keys")
        require(softmax_precision == residual_block_mode == 0, "a union has precision 0, no tail")
    else:
        require(mask_mode == _CAUSAL and block_shape[0] == 1, "the double knows causal rows only")
    return schedule(*heads, *block_shape, mask_mode, softmax_precision, residual_block_mode)


@packaged(TRANSFORMER, _ATTENTION)
def generic_block_sparse_attention_metadata(
    blocks, counts, num_heads_q, num_heads_kv, head_dim, block_shape, *, max_seqlen_q=-1,
    max_seqlen_kv=-1, **options,
):  # fmt: skip
    _check_choice(blocks, counts)
    return _attention_schedule((num_heads_q, num_heads_kv, head_dim), block_shape, **options)


@packaged(TRANSFORMER, _ATTENTION)
def generic_block_sparse_attention(
    q, k, v, blocks, counts, block_shape, *, metadata, block_table, softmax_scale, attn_mask=None,
    q_dequant_scale=None, k_dequant_scale=None, v_dequant_scale=None, p_quant_scale=None,
    dst_type_max=0.0, return_softmax_lse=False, attention_out_dtype=None, **options,
):  # fmt: skip
    if options["layout_kv"] == "PA_BNBD":
        k, v = k.transpose(1, 2), v.transpose(1, 2)
    scales = (q_dequant_scale, k_dequant_scale, v_dequant_scale, p_quant_scale)
    require(all(scale is None for scale in scales) and not return_softmax_lse, "16 bits, no LSE")
    require(q.dtype == k.dtype == v.dtype and q.dtype in HALF, "Q, K and V must have one dtype")
    require(attention_out_dtype in (None, q.dtype), "the result has the dtype of Q")
    require(k.shape == v.shape and k.shape[1::2] == (PAGE, q.shape[2]), "pages of 128 tokens")
    require(block_table.dtype == torch.int32, "block_table must be int32")
    _check_choice(blocks, counts)
    require(len(blocks) == k.shape[2], "each head of keys needs its blocks")
    expected = _attention_schedule((q.shape[1], *k.shape[2:]), block_shape, **options)
    require(torch.equal(metadata, expected), "the metadata is for another call")
    require((attn_mask is not None) == (options["mask_mode"] == _BY_UNION), "a union has a mask")
    (rows, size), groups = block_shape, itertools.count()
    out = torch.zeros_like(q)
    for index, queries, length in requests(options["cu_seqlens_q"], options["seqused_kv"], len(q)):
        seen = torch.zeros(len(blocks), len(queries), -(-length // size) * size, dtype=torch.bool)
        for first in range(0, len(queries), rows):
            group, visible = next(groups), length - len(queries) + first + 1
            for head, own in enumerate(seen[:, first : first + rows]):
                if attn_mask is None:
                    choice = blocks[head, queries[first]], counts[head, queries[first]]
                    tail = bool(options.get("residual_block_mode"))
                    own[0, : max(visible, 0)] = _chosen(*choice, size, visible, tail)
                else:
                    used = blocks[head, group, : counts[head, group]].long()
                    mask = attn_mask[head, group, : len(used), : len(own)]
                    own.unflatten(1, (-1, size))[:, used] = mask.transpose(0, 1)
        keys, values = (paged(cache, block_table[index], length) for cache in (k, v))
        query = q[queries].float().unflatten(1, (len(blocks), -1))
        scores = torch.einsum("qhgd,khd->hgqk", query, keys) * softmax_scale
        weights = scores.masked_fill(~seen[:, None, :, :length], -torch.inf).softmax(-1)
        weights = weights.where(seen.any(-1)[:, None, :, None], 0)
        out[queries] = torch.einsum("hgqk,khd->qhgd", weights, values).flatten(1, 2).to(q.dtype)
    return out, torch.empty(0)
