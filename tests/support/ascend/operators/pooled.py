"""GLM-5.3's sparse attention: keys are pooled, pools are chosen, and their tokens attended to.

The first two operators have no schema. They follow vllm-ascend's calls and its notes on them.
"""

import itertools

import torch
from torch.nn import functional

from tests.support.ascend.operators.packaged import TRANSFORMER, packaged
from tests.support.npu_double import HALF, require


def paged(cache, blocks, positions):
    """Return a request's rows at these positions, from blocks x rows x one head x width."""
    size = cache.shape[1]
    return cache[blocks[positions // size].long(), positions % size].flatten(positions.ndim)


def requests(ends):
    """Yield each request that has tokens, with their rows."""
    spans = itertools.pairwise([0, *map(int, ends)])
    return ((i, slice(start, end)) for i, (start, end) in enumerate(spans) if end > start)


def best(scores, visible, count):
    """Return each row's `count` best columns among its first `visible`, and then -1."""
    hidden = torch.arange(scores.shape[1]) >= visible[:, None]
    order = scores.masked_fill(hidden, -torch.inf).argsort(descending=True, stable=True)[:, :count]
    order = functional.pad(order, (0, count - order.shape[1]))
    return order.masked_fill(torch.arange(count) >= visible[:, None], -1).int()


@packaged(TRANSFORMER)
def key_pool(x, wk, gate_weight, ape, states, table, start_pos, *, cu_seqlens, cmp_ratio, **norm):
    """Return the complete pools. `states` holds the keys and gates of the others."""
    require(x.dtype == wk.dtype == gate_weight.dtype == torch.bfloat16, "x and weights: BF16")
    require(wk.shape == gate_weight.shape == (ape.shape[1], x.shape[1]), "weights: D x H")
    require(ape.dtype == states.dtype == torch.float32, "ape and the states must be float32")
    require(states.shape[1:] == (cmp_ratio, 2 * len(wk)), "a state holds one pool")
    affine = norm["norm_weight"], norm["norm_bias"], norm["norm_eps"]
    keys = functional.layer_norm(x.float() @ wk.float().T, wk.shape[:1], *affine)
    rows = torch.cat([keys, x.float() @ gate_weight.float().T], 1)
    out, done = x.new_zeros(min(len(x), len(x) // cmp_ratio + len(start_pos)), len(wk)), 0
    for i, span in requests(cu_seqlens[1:]):
        first, offset = divmod(int(start_pos[i]), cmp_ratio)
        known = torch.cat([states[table[i, first], :offset], rows[span]])
        for block, pool in enumerate(known.split(cmp_ratio), first):
            states[table[i, block], : len(pool)] = pool
            if len(pool) == cmp_ratio:
                key, gate = pool.chunk(2, 1)
                out[done], done = ((gate + ape).softmax(0) * key).sum(0), done + 1
    return out


@packaged(TRANSFORMER)
def pool_key_indexer(query, pool_key, weights, tails, *, topk, pool_size, block_table, **rest):
    """Return the tokens of each query's best pools. vllm-ascend adds those of an unfinished one."""
    require(query.dtype == pool_key.dtype == weights.dtype == torch.bfloat16, "the double: BF16")
    modes = rest["layout_q"], rest["layout_k"], rest["mask_mode"]
    require(modes == ("TND", "PA_BBND", 3), "the double knows causal, paged TND only")
    require(topk % pool_size == 0 and query.shape[-1] == 128, "whole pools, and heads of 128")
    out = torch.full((len(query), topk + pool_size - 1), -1, dtype=torch.int32)
    for i, span in requests(rest["actual_seq_q"]):
        pools = int(rest["actual_seq_k"][i])
        require(pools > 0, "with no pool, the kernel writes beyond its output")
        keys = paged(pool_key, block_table[i], torch.arange(pools)).float()
        scores = (weights[span, :, None] * (query[span].float() @ keys.T).relu()).sum(1)
        seen = pools * pool_size + int(tails[i]) + torch.arange(1 - len(scores), 1)
        chosen = best(scores, seen // pool_size, topk // pool_size)[..., None]
        tokens = torch.where(chosen < 0, -1, chosen * pool_size + torch.arange(pool_size))
        out[span, :topk] = tokens.flatten(1)
    return out, torch.empty(0)


def npu_sparse_flash_attention(query, key, value, sparse_indices, scale_value, **rest):
    """vllm-ascend's own kernel. A row's list of tokens ends at its first -1."""
    modes = ("layout_query", "layout_kv", "sparse_block_size", "sparse_mode", "attention_mode")
    require([*map(rest.get, modes)] == ["TND", "PA_BSND", 1, 3, 2], "not in the double")
    require(rest["query_rope"] is None and not rest.get("return_softmax_lse"), "not in the double")
    require(query.dtype == key.dtype == value.dtype and query.dtype in HALF, "16 bits throughout")
    require(query.shape[-1] == key.shape[-1] == 512, "heads must be 512 wide")
    require(query.shape[1] in (1, 2, 4, 8, 16, 32, 64, 128), "heads: a power of two up to 128")
    require(key.shape[1] % 16 == 0 and key.shape[1] <= 1024, "blocks: multiples of 16 up to 1024")
    require(sparse_indices.dtype == torch.int32, "sparse_indices must be int32")
    out = torch.zeros_like(query)
    for i, span in requests(rest["actual_seq_lengths_query"]):
        chosen, blocks = sparse_indices[span, 0].long(), rest["block_table"][i]
        own = int(rest["actual_seq_lengths_kv"][i]) + torch.arange(-len(chosen), 0)
        used = (chosen >= 0).cummin(1).values & (chosen <= own[:, None])
        keys, values = (paged(cache, blocks, chosen * used).float() for cache in (key, value))
        scores = (query[span].float() @ keys.mT * scale_value).where(used[:, None], -torch.inf)
        out[span] = scores.softmax(-1).nan_to_num() @ values.where(used[..., None], 0)
    return out, torch.empty(0), torch.empty(0)


KERNELS = (npu_sparse_flash_attention,)
