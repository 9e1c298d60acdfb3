"""Latent attention (MLA)."""

import torch

from tests.support.ascend.operators.attention import attention, store, with_sinks
from tests.support.ascend.operators.named import operator
from tests.support.npu_double import require


@operator
def npu_fused_infer_attention_score_v2(query, key, value, query_rope, key_rope, **rest):
    layout = rest["input_layout"]
    if layout == "TND" and rest["learnable_sink"] is not None:
        return with_sinks(query, key, value, **rest)
    require(layout in ("TND_NTD", "BNSD_NBSD"), f"layout {layout} is not in the double")
    single = layout == "BNSD_NBSD"
    q, q_rope = (x.squeeze(2) if single else x for x in (query, query_rope))
    ends = list(range(1, len(q) + 1)) if single else rest["actual_seq_qlen"]
    k, v, k_rope = (x.transpose(1, 2) for x in (key, value, key_rope))
    out, log_sums = attention(
        *(q, k, v, ends, rest["actual_seq_kvlen"], rest["block_table"]),
        *(rest["num_key_value_heads"], rest["softmax_scale"], rest["sparse_mode"]),
        ropes=(q_rope, k_rope),
    )
    out = out.transpose(0, 1).contiguous()
    return out.unsqueeze(2) if single else out, log_sums


@operator
def npu_interleave_rope(x, cos, sin):
    even, odd = x.float()[..., 0::2], x.float()[..., 1::2]
    return (torch.cat([even, odd], -1) * cos + torch.cat([-odd, even], -1) * sin).to(x.dtype)


@operator
def npu_kv_rmsnorm_rope_cache(kv, gamma, cos, sin, index, k_cache, ckv_cache, epsilon, **rest):
    require(rest["cache_mode"] == "PA", "the double knows the PA layout only")
    latent, rope = kv[..., : len(gamma)], npu_interleave_rope(kv[..., len(gamma) :], cos, sin)
    latent = torch.rms_norm(latent.float(), gamma.shape, gamma.float(), epsilon).to(kv.dtype)
    store(k_cache, rope, index)
    store(ckv_cache, latent, index)
    return k_cache, ckv_cache, rope, latent


@operator
def npu_transpose_batchmatmul(input, weight, perm_x1, perm_y, **_):
    return (input.permute(perm_x1 or (0, 1, 2)) @ weight).permute(perm_y).contiguous()


@operator
def npu_gather_pa_kv_cache(key_cache, value_cache, block_tables, seq_lens, seq_offset, **rest):
    spans = list(zip(block_tables.long(), seq_offset.tolist(), seq_lens.tolist(), strict=False))
    for cache, out in ((key_cache, rest["key"]), (value_cache, rest["value"])):
        out.copy_(torch.cat([cache[row].flatten(0, 1)[at : at + n] for row, at, n in spans]))


@operator
def npu_attention_update(lse, local_out, update_type):
    weights = torch.stack(lse).softmax(0)[..., None]
    return (torch.stack(local_out).nan_to_num() * weights).sum(0), torch.stack(lse).logsumexp(0)
