"""Stand-ins for vLLM's CPU operators: activations, rotary embeddings and dense experts."""

import torch
from torch.nn import functional

from tests.support.host.library import operator


@operator("(SymInt[] nodes) -> ()")
def init_cpu_memory_env(nodes):
    pass


@operator("(Tensor! out, Tensor x) -> ()")
def silu_and_mul(out, x):
    out.copy_(_gated(x))


def _gated(x):
    gate, up = x.float().chunk(2, -1)
    return (functional.silu(gate) * up).to(x.dtype)


@operator("(Tensor positions, Tensor! q, Tensor!? k, int size, Tensor cache, bool neox) -> ()")
def rotary_embedding(positions, q, k, size, cache, neox):
    cos, sin = cache[positions.flatten(), None].float().chunk(2, -1)
    for x in (q,) if k is None else (q, k):
        x = x.view(len(cos), -1, size)
        assert x.shape[1] == 1 or x.stride(1) == size, "the real kernel misreads heads lying apart"
        x = x[..., : cache.shape[1]]
        a, b = x.chunk(2, -1) if neox else (x[..., ::2], x[..., 1::2])
        first, second = a * cos - b * sin, b * cos + a * sin
        a.copy_(first)
        b.copy_(second)


@operator("(Tensor weight, Tensor! packed, str isa) -> ()")
def prepack_moe_weight(weight, packed, isa):
    packed.copy_(weight)


@operator(
    "(Tensor! out, Tensor x, Tensor up, Tensor down, Tensor? up_bias, Tensor? down_bias, "
    "Tensor shares, Tensor ids, bool unweighted, str activation, str isa) -> ()"
)
def cpu_fused_moe(out, x, up, down, up_bias, down_bias, shares, ids, unweighted, activation, isa):
    assert (activation, up_bias, down_bias, unweighted) == ("silu", None, None, False)
    total = torch.zeros(out.shape)
    for expert in ids[ids >= 0].unique().tolist():
        token, pick = torch.where(ids == expert)
        result = _gated(x[token] @ up[expert].T).float() @ down[expert].float().T
        total.index_add_(0, token, result * shares[token, pick, None])
    out.copy_(total)


@operator("(Tensor! logits, Tensor? k, Tensor? p) -> ()")
def cpu_topk_topp_exact(logits, k, p):
    assert logits.dtype == torch.float32
    ranked, order = logits.sort(descending=True)
    if k is not None:
        ranked = ranked.masked_fill(ranked < ranked.gather(1, k.long()[:, None] - 1), -torch.inf)
    if p is not None:
        shares = ranked.softmax(-1)
        ranked = ranked.masked_fill(shares.cumsum(-1) - shares >= p[:, None], -torch.inf)
    logits.scatter_(1, order, ranked)
