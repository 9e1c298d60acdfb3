"""The NPU double's operators for experts. Each refuses an id beyond the real experts."""

import sys

import torch
from torch import distributed

from tests.support.ascend.operators import named
from tests.support.npu_double import HALF, nz_of, operator, require
from tests.support.npu_matmul import integer_product, round_rows, spans, stacked


def _check_ids(ids, experts):
    require(ids.dtype == torch.int32, "expert ids must be int32")
    require(
        ids.is_meta or bool(((ids >= 0) & (ids < experts)).all()),
        f"an id beyond the {experts} experts",
    )


def _sorted_by_expert(x, ids, first, last):
    """Return a row for each pick, those of experts `first` to `last` first, and each pick's row."""
    flat = ids.flatten().long()
    if x.is_meta:
        return x.new_empty(len(flat), *x.shape[1:]), flat.int(), flat.new_empty(last - first)
    here = (flat >= first) & (flat < last)
    order = torch.where(here, flat, last).argsort(stable=True)
    counts = flat[here].sub(first).bincount(minlength=last - first)
    rows = x.repeat_interleave(len(flat) // max(len(x), 1), 0)[order]
    return rows, torch.where(here, order.argsort(), -1).int(), counts


@operator
def npu_moe_init_routing_v2(chip, x, ids, scale, offset, active, capacity, experts, *rest):
    _check_ids(ids, experts)
    first, last = rest[4]
    mode, cumulative = rest[3], rest[1] == 0
    require(mode in (-1, 1) and offset is None, "the double knows no static or MX rounding")
    if mode == 1:
        require(x.dtype != torch.int8 and scale is None, "not in the double")
        x, scale = round_rows(x.float())
    rows, places, counts = _sorted_by_expert(x, ids, first, last)
    steps = torch.empty(0)
    if scale is not None:
        require((scale.dtype, scale.shape) == (torch.float32, x.shape[:1]), "one scale a token")
        steps = _sorted_by_expert(scale, ids, first, last)[0]
    return rows, places, counts.cumsum(0) if cumulative else counts, steps


@operator
def npu_moe_gating_top_k_softmax(chip, x, finished, k):
    weights, ids = x.float().softmax(-1).topk(k)
    return weights.to(x.dtype), ids.int(), torch.arange(ids.numel()).view(k, -1).T.int()


@operator
def npu_moe_token_permute(chip, tokens, ids, count, padded):
    return _sorted_by_expert(tokens, ids, 0, 1024)[:2]


@operator
def npu_moe_token_unpermute(chip, rows, places, weights, padded, shape):
    picked = rows[places.long()]
    if weights is None:
        return picked
    # Another rank's picks have no weight, and point at a row that may be uninitialised padding.
    weights = weights[..., None]
    return (picked.view(*weights.shape[:2], -1) * weights).where(weights != 0, 0).sum(1)


def _from_all_ranks(tensor):
    parts = [torch.empty_like(tensor) for _ in range(distributed.get_world_size())]
    distributed.all_gather(parts, tensor.contiguous())
    return torch.cat(parts)


@operator
def npu_moe_distribute_dispatch_v2(chip, x, ids, group, ranks, rank, experts, *rest):
    _check_ids(ids, experts)
    require(all(len(set(row)) == len(row) for row in ids.tolist()), "an expert twice for a token")
    share, nothing = experts // ranks, torch.empty(0)
    rows, places, counts = _sorted_by_expert(
        _from_all_ranks(x), _from_all_ranks(ids), rank * share, (rank + 1) * share
    )
    mode, cumulative = rest[11], rest[13] == 0
    require(mode in (0, 2) and x.dtype in HALF, "16-bit tokens, sent as they are or as int8")
    rows, steps = round_rows(rows.float()) if mode else (rows, nothing)
    return rows, steps, places, counts.cumsum(0) if cumulative else counts, *[nothing] * 3


@operator
def npu_moe_distribute_combine_v2(
    chip, rows, ids, places, sent, weights, group, ranks, rank, *rest
):
    picked = rows[places.long()] * (places >= 0)[:, None]
    distributed.all_reduce(picked)
    return (picked.view(ranks, *ids.shape, -1)[rank] * weights[..., None]).sum(1).to(rows.dtype)


def _swiglu_rounded(x, steps, weight, scale, ends, limit):
    experts, _, width = weight.shape
    require(width <= 10240, "N must be at most 10240")
    require((scale.dtype, scale.shape) == (torch.float32, (experts, width)), "weight_scale")
    out = torch.zeros(len(x), width // 2, device=x.device)
    for e, span in enumerate(spans(ends, False, experts, len(x))):
        if span.start != span.stop:
            gate, up = integer_product(x[span], weight[e], scale[e], steps[span]).chunk(2, 1)
            if limit:
                gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
            out[span] = gate * gate.sigmoid() * up
    return round_rows(out)


def grouped_matmul_swiglu_quant_weight_nz(
    x, weight, weight_scale, x_scale, group_list, *, bias=None, swiglu_limit=0.0
):
    """vllm-ascend builds this kernel for A2 and A3, and it reads any weight as NZ."""
    require(sys.modules["torch_npu"].chip in ("A2", "A3"), "the kernel is for A2 and A3")
    require(nz_of(weight) and bias is None, "the weight must be NZ, with no bias")
    return *_swiglu_rounded(x, x_scale, weight, weight_scale, group_list, swiglu_limit), None


@operator
def npu_grouped_matmul_swiglu_quant(chip, x, weight, ends, scale, steps, bias, offset):
    """CANN's build of the same kernel."""
    rounded = grouped_matmul_swiglu_quant_weight_nz(x, weight, scale, steps, ends, bias=bias)[:2]
    return *rounded, steps.new_empty(0)


def grouped_matmul_swiglu_quant_weight_nz_tensor_list(
    x, weight, weight_scale, x_scale, group_list, *, swiglu_limit=0.0
):
    """vllm-ascend fills these lists with `clone`, so the double cannot ask for NZ."""
    require(sys.modules["torch_npu"].chip in ("A2", "A3"), "the kernel is for A2 and A3")
    stacks = stacked(weight, each=True), stacked(weight_scale, each=True)
    return *_swiglu_rounded(x, x_scale, *stacks, group_list, swiglu_limit), None


def dispatch_ffn_combine(x, weight1, weight2, expert_idx, scale1, scale2, probs, out, **rest):
    """Fused MC2 for W8A8. Each scale is a float32 in the low half of an int64."""
    require(sys.modules["torch_npu"].chip == "A3" and x.dtype in HALF, "16-bit tokens on an A3")
    each = weight1[0].ndim == 2
    require(each or (nz_of(weight1[0]) and nz_of(weight2[0])), "the weights must be NZ")
    require({scale1[0].dtype, scale2[0].dtype} == {torch.int64}, "scales must be int64")
    up, down = stacked(weight1, each), stacked(weight2, each)
    ups, downs = (
        stacked(s, each).int().view(torch.float32).view(len(up), -1) for s in (scale1, scale2)
    )
    ranks, rank = distributed.get_world_size(), distributed.get_rank()
    _check_ids(expert_idx, ranks * len(up))
    mine = rank * len(up), (rank + 1) * len(up)
    rows, places, counts = _sorted_by_expert(_from_all_ranks(x), _from_all_ranks(expert_idx), *mine)
    inner = _swiglu_rounded(
        *round_rows(rows.float()), up, ups, counts.cumsum(0), rest["swiglu_limit"]
    )
    for e, span in enumerate(spans(counts, True, len(up), len(rows))):
        rows[span] = integer_product(inner[0][span], down[e], downs[e], inner[1][span])
    rest["expert_token_nums"].copy_(counts)
    out.copy_(
        npu_moe_distribute_combine_v2(
            None, rows, expert_idx, places, None, probs, None, ranks, rank
        )
    )


def moe_gating_top_k(x, k, renorm, norm_type, group_count, routed_scaling_factor, bias_opt, **_):
    """vllm-ascend's own router kernel. Sigmoid scores are always normalised."""
    require(group_count == 1, "the double knows one group of experts only")
    scores = x.float().sigmoid() if norm_type else x.float().softmax(-1)
    ids = (scores if bias_opt is None else scores + bias_opt).topk(k).indices
    weights = scores.gather(-1, ids)
    weights = weights / weights.sum(-1, keepdim=True) if renorm or norm_type else weights
    return (weights * routed_scaling_factor).to(x.dtype), ids.int(), scores


@named.operator
def npu_moe_gating_top_k(bias, **rest):
    return moe_gating_top_k(bias_opt=bias, **rest)


KERNELS = (
    moe_gating_top_k,
    grouped_matmul_swiglu_quant_weight_nz,
    grouped_matmul_swiglu_quant_weight_nz_tensor_list,
    dispatch_ffn_combine,
)
