"""The NPU double's operators for experts. Each refuses an id beyond the real experts."""

import torch
from torch import distributed

from tests.support.ascend.operators import named
from tests.support.npu_double import operator, require


def _check_ids(ids, experts):
    require(ids.dtype == torch.int32, "expert ids must be int32")
    require(bool(((ids >= 0) & (ids < experts)).all()), f"an id beyond the {experts} experts")


def _sorted_by_expert(x, ids, first, last):
    """Return a row for each pick, those of experts `first` to `last` first, and each pick's row."""
    flat = ids.flatten().long()
    here = (flat >= first) & (flat < last)
    order = torch.where(here, flat, last).argsort(stable=True)
    counts = flat[here].sub(first).bincount(minlength=last - first)
    rows = x.repeat_interleave(len(flat) // max(len(x), 1), 0)[order]
    return rows, torch.where(here, order.argsort(), -1).int(), counts


@operator
def npu_moe_init_routing_v2(chip, x, ids, scale, offset, active, capacity, experts, *rest):
    _check_ids(ids, experts)
    first, last = rest[4]
    rows, places, counts = _sorted_by_expert(x, ids, first, last)
    cumulative = rest[1] == 0
    return rows, places, counts.cumsum(0) if cumulative else counts, torch.empty(0)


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
    cumulative = rest[13] == 0
    return rows, nothing, places, counts.cumsum(0) if cumulative else counts, *[nothing] * 3


@operator
def npu_moe_distribute_combine_v2(
    chip, rows, ids, places, sent, weights, group, ranks, rank, *rest
):
    picked = rows[places.long()] * (places >= 0)[:, None]
    distributed.all_reduce(picked)
    return (picked.view(ranks, *ids.shape, -1)[rank] * weights[..., None]).sum(1).to(rows.dtype)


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
