"""DeepSeek-V4's attention to a window and to compressed tokens, and its router.

The arguments are those of vllm-ascend's bindings, and the limits those of each kernel's tiling and
README, for an A2 or A3.
"""

import torch
from torch.nn import functional

from tests.support.ascend.operators.pooled import best, paged, requests
from tests.support.npu_double import HALF, nz_of, require

_PLAN = 1024  # The length of the metadata that divides a kernel's work among the cores.


def _turned(x, cos, sin):
    pairs = x.float().unflatten(-1, (-1, 2))
    return x * cos.float() + torch.stack([-pairs[..., 1], pairs[..., 0]], -1).flatten(-2) * sin


def inplace_partial_rotary_mul(x, r1, r2, rotary_mode, partial_slice, negate_sin=False):
    require(rotary_mode == "interleave" and x.ndim == r1.ndim == 4, "interleaved, in 4 dimensions")
    part = x[..., slice(*partial_slice)]
    part.copy_(_turned(part, r1, -r2 if negate_sin else r2))


def _completed(cu_seqlens, start_pos, ratio):
    """Yield each request with its rows, its first position, and the groups that it completes."""
    for i, span in requests(cu_seqlens[1:]):
        if (start := int(start_pos[i])) >= 0:
            yield i, span, start, range(start // ratio, (start + span.stop - span.start) // ratio)


def compressor_metadata_out(
    rope_cos, rope_sin, cu_seqlens, start_pos, table, block_size, form, ratio, count, *outputs
):
    require(form == 2, "the double knows slots as a block and an offset only")
    cos, sin, slots = outputs
    cos[:], sin[:], slots[:, 0], slots[:, 1] = 1, 0, -1, block_size - 1
    found = _completed(cu_seqlens[: count + 1], start_pos, ratio)
    groups = [(i, group) for i, _, _, completed in found for group in completed]
    for row, (i, group) in enumerate(groups[: len(slots)]):
        if (block := int(table[i, group // block_size])) > 0:
            cos[row], sin[row] = rope_cos[group * ratio], rope_sin[group * ratio]
            slots[row, 0], slots[row, 1] = block, group % block_size
    return outputs


def compressor_metadata(rope_cos, *arguments):
    *shared, rows, count = arguments
    cos, sin = rope_cos.new_empty(2, rows, 1, 1, rope_cos.shape[-1])
    slots = torch.empty(rows, 2, dtype=torch.int32)
    return compressor_metadata_out(rope_cos, *shared, count, cos, sin, slots)


def compressor(x, wkv, wgate, states, ape, norm_weight, rope_sin, rope_cos, **rest):
    """Each token's values and gates go to `states`, unless its block is 0."""
    ratio, overlap, width = rest["cmp_ratio"], rest["coff"] == 2, len(norm_weight)
    require(x.dtype == wkv.dtype == wgate.dtype and x.dtype in HALF, "x and weights: 16 bits")
    require(wkv.shape == wgate.shape == (rest["coff"] * width, x.shape[1]), "weights: coff D x H")
    require(not (nz_of(wkv) or nz_of(wgate)), "the weights must be ND")
    require(states.dtype == ape.dtype == torch.float32, "the states and ape must be float32")
    require(x.shape[1] in range(1024, 10241, 512), "H: a multiple of 512 from 1024 to 10240")
    require(width in (128, 512) and rest["rope_head_dim"] == 64, "D: 128 or 512, with 64 rotated")
    require((rest["rotary_mode"], rest["cache_mode"], rest["seqused"]) == (2, 1, None), "modes")
    table, starts = rest["state_block_table"], rest["start_pos"]
    require(len(rope_sin) == min(len(x), len(x) // ratio + len(starts)), "one angle for each row")
    out, done = torch.zeros(len(rope_sin), width), 0
    for i, span, start, groups in _completed(rest["cu_seqlens"], starts, ratio):
        positions = torch.arange(start, start + span.stop - span.start)
        values, gates = (x[span].float() @ weight.float().T for weight in (wkv, wgate))
        fresh = torch.cat([values, gates + ape[positions % ratio]], 1)
        first = max(groups.start - overlap, 0) * ratio
        known = torch.cat([paged(states, table[i], torch.arange(first, start)), fresh])
        blocks = table[i, positions // states.shape[1]].long()
        states[blocks[blocks > 0], positions[blocks > 0] % states.shape[1]] = fresh[blocks > 0]
        for group in groups:
            at = group * ratio - first
            rows = known[at : at + ratio].view(ratio, 2, -1)[..., -width:]
            if overlap and group:
                rows = torch.cat([known[at - ratio : at].view(ratio, 2, -1)[..., :width], rows])
            out[done], done = (rows[:, 1].softmax(0) * rows[:, 0]).sum(0), done + 1
    out = functional.rms_norm(out, (width,), norm_weight.float(), rest["norm_eps"])
    out[:, -64:] = _turned(out[:, -64:], rope_cos, rope_sin)
    return out.to(x.dtype)


def npu_quant_lightning_indexer_v2_metadata(**_):
    return torch.ones(_PLAN, dtype=torch.int32)


def npu_sparse_attn_sharedkv_metadata(**_):
    return torch.ones(_PLAN, dtype=torch.int32)


def npu_quant_lightning_indexer_v2(query, key, weights, topk, cmp_ratio, **rest):
    steps, key_steps = rest["query_dequant_scale"], rest["key_dequant_scale"]
    require(rest["quant_mode"] == 2 and query.dtype == key.dtype == torch.int8, "int8 only")
    require(weights.dtype == steps.dtype == key_steps.dtype == torch.float16, "scales: float16")
    require(query.shape[1:] == (64, 128) and 0 < topk <= 2048, "64 heads of 128; 2048 at most")
    modes = rest["layout_q"], rest["layout_k"], rest["mask_mode"], rest["return_value"]
    require(modes == ("TND", "PA_BBND", 3, 0), "the double knows causal, paged TND only")
    require(rest["metadata"].shape == (_PLAN,), "the metadata is required")
    out = torch.full((len(query), 1, topk), -1, dtype=torch.int32)
    for i, span in requests(rest["cu_seqlens_q"][1:]):
        held, blocks = torch.arange(int(rest["seqused_k"][i])), rest["block_table"][i]
        keys = paged(key, blocks, held).float() * paged(key_steps, blocks, held)
        factors = weights[span].float() * steps[span].view(-1, 64)
        scores = (factors[:, None] @ (query[span].float() @ keys.T).relu_())[:, 0]
        length = len(held) * cmp_ratio + int(rest["cmp_residual_k"][i])
        out[span, 0] = best(scores, (length + torch.arange(1 - len(scores), 1)) // cmp_ratio, topk)
    return out, torch.empty(0)


def npu_sparse_attn_sharedkv(q, *, ori_kv, cmp_kv=None, cmp_sparse_indices=None, sinks, **rest):
    """Keys are their own values. A sink takes some of each head's attention, and gives nothing."""
    require(q.dtype == ori_kv.dtype and q.dtype in HALF and sinks.dtype == torch.float32, "dtypes")
    require(q.shape[1] % 4 == 0 and q.shape[2] == 512, "heads: a multiple of 4, and 512 wide")
    modes = rest["layout_q"], rest["layout_kv"], rest["ori_mask_mode"], rest["ori_win_right"]
    require(modes == ("TND", "PA_ND", 4, 0), "the double knows a causal window, paged, in TND")
    require(rest["metadata"].shape == (_PLAN,), "the metadata is required")
    slots = rest.get("ori_sparse_indices")  # DSpark's: the cache's slots that each token sees.
    require(slots is None or cmp_kv is None, "not in the double")
    require(slots is None or (slots.dtype, slots.shape[1]) == (torch.int32, 1), "int32, one head")
    out, window, ratio = torch.zeros_like(q), rest["ori_win_left"], rest["cmp_ratio"]
    for i, span in requests(rest["cu_seqlens_q"][1:]):
        length = int(rest["seqused_kv"][i])
        if length < span.stop - span.start:  # Padding.
            continue
        own = torch.arange(length + span.start - span.stop, length)[:, None]
        recent = torch.arange(max(int(own[0]) - window, 0), length)
        keys = paged(ori_kv, rest["ori_block_table"][i], recent)
        used = (recent <= own) & (recent >= own - window)
        if slots is not None:
            seen = slots[span, 0].long()
            listed = seen[seen >= 0].unique()
            keys, used = ori_kv.flatten(0, 2)[listed], (seen[..., None] == listed).any(1)
        if cmp_kv is not None:
            require(ratio in (4, 128) and rest["cmp_mask_mode"] == 3, "cmp_ratio: 4 or 128")
            groups = torch.arange(length // ratio)
            visible = groups < (own + 1) // ratio
            if cmp_sparse_indices is not None:
                require(cmp_sparse_indices.shape[-1] in (512, 1024), "K must be 512 or 1024")
                chosen = torch.zeros(len(own), len(groups) + 1, dtype=torch.bool)
                chosen[torch.arange(len(own))[:, None], cmp_sparse_indices[span, 0].long()] = True
                visible &= chosen[:, :-1]
            keys = torch.cat([keys, paged(cmp_kv, rest["cmp_block_table"][i], groups)])
            used = torch.cat([used, visible], 1)
        scores = q[span].float() @ keys.float().T * rest["softmax_scale"]
        scores = scores.masked_fill_(~used[:, None], -torch.inf)
        scores = torch.cat([scores, sinks[:, None].expand(len(own), -1, 1)], -1)
        out[span] = scores.softmax(-1)[..., :-1] @ keys.float()
    return out, torch.empty(0)


def moe_gating_top_k_hash(x, k, bias=None, input_ids=None, tid2eid=None, **rest):
    """With `tid2eid`, a token's id names its experts."""
    require((rest["norm_type"], rest["group_count"]) == (2, 1), "the double: sqrt-softplus")
    require(rest.get("bias_vl") is rest.get("expert_replica_routing_table") is None, "not here")
    scores = functional.softplus(x.float()).sqrt()
    if tid2eid is None:
        ids = (scores if bias is None else scores + bias).topk(k).indices
    else:
        require(input_ids.shape == x.shape[:1] and tid2eid.shape[1] == k, "one row for each token")
        ids = tid2eid[input_ids.long()].long()
    weights = scores.gather(1, ids)
    weights = weights / (weights.sum(1, keepdim=True) + rest["eps"])
    return (weights * rest["routed_scaling_factor"]).to(x.dtype), ids.int(), scores


def npu_rms_norm_cast(x, gamma, epsilon=1e-6):
    """For the router of vllm-ascend 0.30, which takes the same values in float32."""
    require(x.dtype == gamma.dtype and x.dtype in HALF, "x and gamma must have the same 16 bits")
    y = functional.rms_norm(x.float(), gamma.shape, gamma.float(), epsilon).to(x.dtype)
    return y, y.float()


KERNELS = (
    npu_rms_norm_cast,
    inplace_partial_rotary_mul,
    compressor_metadata,
    compressor_metadata_out,
    compressor,
    npu_quant_lightning_indexer_v2_metadata,
    npu_quant_lightning_indexer_v2,
    npu_sparse_attn_sharedkv_metadata,
    npu_sparse_attn_sharedkv,
    moe_gating_top_k_hash,
)
