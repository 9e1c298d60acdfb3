"""MiniMax-M3's indexer, its experts' activation, and its sparse attention on vllm-ascend 0.30.

They follow the schemas, checks and READMEs in vllm-ascend's `csrc`, and the reference
for the choice of blocks in its `test_minimax_m3_sparse_attn.py`.
"""

import torch
from torch.nn import functional

from tests.support.ascend.operators import block_sparse
from tests.support.ascend.operators.block_sparse import PAGE, paged, requests
from tests.support.ascend.operators.packaged import TRANSFORMER, packaged
from tests.support.npu_double import HALF, require
from tests.support.npu_matmul import round_rows

_FIRST, _LOCAL = 1e30, 1e29


def npu_msa_index_score(
    query, key, block_table, start_loc, *, atten_mask, actual_seq_qlen, actual_seq_klen,
    layout_key, sparse_mode, init_blocks=0, local_blocks=0,
):  # fmt: skip
    """Return heads x queries x blocks: the best product of a query with a block's visible keys."""
    require(query.ndim == 3 and query.dtype == key.dtype and key.dtype in HALF, "16-bit Q and K")
    require(layout_key == "BBND" and key.shape[1:] == (PAGE, 1, query.shape[2]), "pages of 128")
    lengths = (block_table, start_loc, actual_seq_qlen, actual_seq_klen)
    require(all(each.dtype == torch.int32 for each in lengths), "tables and lengths must be int32")
    require(len(block_table) == len(start_loc) == len(actual_seq_klen), "one row for each request")
    mask = atten_mask is not None and (atten_mask.dtype, atten_mask.shape)
    require(mask == {0: False, 3: (torch.int8, (2048, 2048))}[sparse_mode], "mode 3 has a mask")
    require(max(init_blocks, local_blocks) <= block_table.shape[1], "more forced blocks than exist")
    width = -(-block_table.shape[1] // 16) * 16
    scores = torch.full((query.shape[1], len(query), width), -torch.inf)
    for index, rows, length in requests(actual_seq_qlen, actual_seq_klen, len(query)):
        keys = paged(key, block_table[index], length)[:, 0]
        products = query[rows].float().transpose(0, 1) @ keys.T
        positions = torch.arange(length - len(rows), length)[:, None]
        if sparse_mode:
            products.masked_fill_(torch.arange(length) > positions, -torch.inf)
        products = functional.pad(products, (0, -length % PAGE), value=-torch.inf)
        best = products.unflatten(-1, (-1, PAGE)).amax(-1)
        blocks, last = torch.arange(best.shape[-1]), positions // PAGE
        best.masked_fill_((blocks <= last) & (blocks < init_blocks), _FIRST)
        best.masked_fill_((blocks <= last) & (blocks > last - local_blocks), _LOCAL)
        scores[:, rows, : best.shape[-1]] = best
    return scores


@packaged(TRANSFORMER)
def msa_index_score(query, key, start_loc, *, block_table, return_choice=0, topk=0, **options):
    """With `return_choice`, it gives each query's best blocks in rising order, and their count."""
    scores = npu_msa_index_score(query, key, block_table, start_loc, **options)
    if not return_choice:
        return scores
    require(return_choice == 1, "the double does not return the chosen blocks' scores")
    require(0 < topk <= 128 and topk % 8 == 0, "topk must be a multiple of 8, up to 128")
    best = functional.pad(scores, (0, topk), value=-torch.inf).topk(topk)
    none = scores.shape[-1] + topk
    blocks = best.indices.where(best.values > -torch.inf, none).sort().values
    return blocks.where(blocks < none, -1).int(), (blocks < none).sum(-1, dtype=torch.int32)


def npu_sparse_attention_score(
    query, key, value, select_idx, block_table, *, select_num_idx, actual_seq_lengths,
    actual_seq_lengths_kv, num_key_value_heads, scale_value, block_size, top_k, inner_precise,
):  # fmt: skip
    require((block_size, num_key_value_heads) == key.shape[1:3], "the sizes must be the cache's")
    require(top_k == select_idx.shape[2], "top_k must be the width of select_idx")
    blocks, shape = (select_idx.contiguous(), select_num_idx.contiguous()), [1, block_size]
    options = {"layout_q": "TND", "layout_kv": "PA_BBND", "mask_mode": 1, "quant_mode": 0}
    options |= {"softmax_precision": 0, "seqused_kv": actual_seq_lengths_kv}
    options["cu_seqlens_q"] = functional.pad(actual_seq_lengths.cumsum(0), (1, 0))
    sizes = query.shape[1], *key.shape[2:]
    plan = block_sparse.generic_block_sparse_attention_metadata(*blocks, *sizes, shape, **options)
    options |= {"metadata": plan, "block_table": block_table, "softmax_scale": scale_value}
    attend = block_sparse.generic_block_sparse_attention
    return attend(query, key, value, *blocks, shape, **options)[0]


def npu_dequant_swiglu_quant(
    x, *, weight_scale, activation_scale, bias, quant_scale, quant_offset, group_index,
    activate_left, quant_mode, swiglu_mode=0, clamp_limit=0.0, glu_alpha=1.0, glu_bias=0.0,
):  # fmt: skip
    """The activation of int8 experts under MC2, after `SwiGluGate` in the kernel's source."""
    require(bias is quant_scale is quant_offset is None, "not in the double")
    require(activate_left and quant_mode == 1, "the double knows one rounding, by rows")
    require(swiglu_mode == 1 or (glu_alpha, glu_bias) == (1, 0), "only mode 1 has alpha and bias")
    require(x.dtype == torch.int32 and x.shape[1] % 64 == 0 < x.shape[1] - 64, "int32, in 64s")
    require(weight_scale.dtype == activation_scale.dtype == torch.float32, "float32 scales")
    require(weight_scale.shape == (len(group_index), x.shape[1]), "a row of scales for an expert")
    require(group_index.dtype == torch.int64 and group_index.sum() <= len(x), "counts of rows")
    scales = weight_scale.repeat_interleave(group_index, 0)
    scales = functional.pad(scales, (0, 0, 0, len(x) - len(scales)))
    gate, up = (x * scales * activation_scale.view(-1, 1)).chunk(2, -1)
    if clamp_limit > 0:
        gate, up = gate.clamp(max=clamp_limit), up.clamp(-clamp_limit, clamp_limit)
    return round_rows(gate * (glu_alpha * gate).sigmoid() * (up + glu_bias))


def is_minimax_sparse_attention_split_kv_available():
    """That kernel is in an experimental package, which CANN does not bring."""
    return False


KERNELS = (
    npu_dequant_swiglu_quant,
    npu_msa_index_score,
    npu_sparse_attention_score,
    is_minimax_sparse_attention_split_kv_available,
)
