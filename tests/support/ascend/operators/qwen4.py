"""Qwen4Exp's mixer of residual streams, and its indexer."""

import torch
from torch.nn import functional

from tests.support.ascend.operators.block_sparse import paged, requests, schedule
from tests.support.ascend.operators.packaged import TRANSFORMER, packaged
from tests.support.npu_double import HALF, nz_of, require


@packaged(TRANSFORMER, "mhc.text_gated_residual")
def text_gated_residual(x, w_down, w_up, *, w_gate, channels, gamma, eps, need_backward):
    """After the reference in vllm-ascend's `test_qwen4_exp_hc_fused.py`."""
    require(x.ndim == 3 and x.dtype in HALF and not need_backward, "x is batch x tokens x streams")
    require(gamma.dtype == torch.float32 and gamma.shape == x.shape[2:], "gamma must be float32")
    for weight in (w_down, w_up, *([] if w_gate is None else [w_gate])):
        require(weight.dtype == x.dtype, "the weights must have the dtype of x")
        require(weight.is_contiguous() and not nz_of(weight), "the weights must be ND")
    streams = x.float().unflatten(-1, (channels, -1))
    normed = functional.rms_norm(streams, streams.shape[-1:], eps=eps).flatten(-2) * (1 + gamma)
    gates = functional.silu(normed @ w_down.float().T / channels) @ w_up.float().T
    mixed = (normed * gates.sigmoid()).view(streams.shape).mean(-2).to(x.dtype)
    if w_gate is None:
        return mixed, x.new_empty(0)
    return mixed, (2 * (normed @ w_gate.float().T / channels).sigmoid()).to(x.dtype)


@packaged(TRANSFORMER)
def lightning_indexer_metadata(
    num_heads_q, num_heads_k, head_dim, topk, *, batch_size, cu_seqlens_q, seqused_k,
    cmp_residual_k, layout_q, layout_k, mask_mode, cmp_ratio,
):  # fmt: skip
    require((layout_q, layout_k, mask_mode) == ("TND", "PA_BBND", 3), "causal, packed and paged")
    require((num_heads_k, head_dim) == (1, 128), "the keys have one head of 128")
    require(0 < topk <= 2048, "topk is at most 2048")
    for lengths in (cu_seqlens_q[1:], seqused_k, cmp_residual_k):
        require((lengths.dtype, lengths.shape) == (torch.int32, (batch_size,)), "int32 lengths")
    return schedule(num_heads_q, topk, batch_size, cmp_ratio)


@packaged(TRANSFORMER)
def lightning_indexer(q, k, weights, topk, *, block_table, metadata, return_value, **options):
    """vllm-ascend has no reference for it. The score is that of DeepSeek's lightning indexer.

    A key stands for `cmp_ratio` tokens, and a query sees those that are whole at its position.
    """
    require(q.dtype == k.dtype and q.dtype in HALF and not return_value, "Q and K in 16 bits")
    require((weights.dtype, weights.shape) == (torch.float32, q.shape[:2]), "a weight for a head")
    require(block_table.dtype == torch.int32, "block_table must be int32")
    sizes = q.shape[1], *k.shape[2:], topk
    expected = lightning_indexer_metadata(*sizes, batch_size=len(block_table), **options)
    require(torch.equal(metadata, expected), "the metadata is for another call")
    ratio, chosen = options["cmp_ratio"], torch.full((len(q), 1, topk), -1, dtype=torch.int32)
    for index, queries, length in requests(options["cu_seqlens_q"], options["seqused_k"], len(q)):
        keys = paged(k, block_table[index], length)[:, 0]
        scores = ((q[queries].float() @ keys.T).relu() * weights[queries, :, None]).sum(1)
        before = length * ratio + int(options["cmp_residual_k"][index]) - queries.stop
        for row, own in zip(queries, scores, strict=True):
            visible = own[: max(before + row + 1, 0) // ratio]
            best = visible.topk(min(topk, len(visible))).indices
            chosen[row, 0, : len(best)] = best
    return chosen, torch.empty(0)
