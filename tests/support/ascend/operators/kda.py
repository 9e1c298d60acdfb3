"""Kimi's delta attention in `fla_npu`, whose state decays by a gate for each column of the key.

The arguments, dtypes and limits are those that flash-linear-attention-npu documents.
"""

import itertools

import torch
from torch.nn import functional

from tests.support.npu_double import HALF, require


def _log_decay(g, *, A_log, dt_bias, use_gate_in_kernel, safe_gate, lower_bound, **_):
    if not use_gate_in_kernel:
        return g.float()
    require(A_log.dtype == dt_bias.dtype == torch.float32, "A_log and dt_bias must be float32")
    require(A_log.shape == g.shape[-2:-1], "one A_log for each head")
    rate, x = A_log.exp()[:, None], g.float() + dt_bias.view(g.shape[-2:])
    if not safe_gate:
        return -rate * functional.softplus(x)
    require(-5 <= lower_bound < 0, "lower_bound must lie in [-5, 0)")
    return lower_bound * (rate * x).sigmoid()


def _tokens(q, k, v, g, beta, scale, options):
    """Return each token's query, key, value, decay and beta."""
    require(options["layout"] == "BSND" and len(q) == 1, "the double knows one packed row in BSND")
    require(options["state_v_first"], "the double knows states of value x key only")
    require(g.shape == (*v.shape[:3], k.shape[3]) and beta.shape == v.shape[:3], "g or beta")
    q, k = (x[0].float().repeat_interleave(v.shape[2] // x.shape[2], 1) for x in (q, k))
    if options.get("use_qk_l2norm_in_kernel"):
        q, k = (x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
    beta = beta[0].float()
    if options.get("use_beta_sigmoid_in_kernel"):
        beta = beta.sigmoid() * (2 if options["allow_neg_eigval"] else 1)
    return list(zip(q * scale, k, v[0].float(), _log_decay(g[0], **options), beta, strict=True))


def _step(state, q, k, v, log_decay, beta):
    state = state.float() * log_decay.exp()[:, None]
    change = beta[:, None] * (v - (state @ k[..., None])[..., 0])
    state = state + change[..., None] * k[:, None]
    return (state @ q[..., None])[..., 0], state


def recurrent_kda(q, k, v, g, beta, states, *, cu_seqlens, ssm_state_indices, scale, **options):
    require(q.dtype == k.dtype == v.dtype == torch.bfloat16, "query, key and value must be BF16")
    require(k.shape[-1] == 128 and v.shape[-1] in (128, 256), "K must be 128, and V 128 or 256")
    require(states.dtype in (torch.bfloat16, torch.float32), "states must be BF16 or float32")
    require(options["inplace_final_state"], "the double updates states in place only")
    tokens, accepted = _tokens(q, k, v, g, beta, scale, options), options["num_accepted_tokens"]
    out = torch.zeros_like(v, memory_format=torch.contiguous_format)
    for i, (start, end) in enumerate(itertools.pairwise(cu_seqlens.tolist())):
        require(0 <= end - start <= 8, "a sequence may have at most 8 tokens")
        if start == end:
            continue
        slots = ssm_state_indices[i if ssm_state_indices.ndim == 2 else slice(start, end)].tolist()
        state = states[slots[0 if accepted is None else int(accepted[i]) - 1]]
        for t in range(start, end):
            out[0, t], state = _step(state, *tokens[t])
            states[slots[t - start]] = state
    return out, None


def chunk_kda_fwd(q, k, v, g, beta, scale, chunk_size, *, initial_state, cu_seqlens, **options):
    require(q.dtype == k.dtype == v.dtype and q.dtype in HALF, "query, key and value: 16 bits")
    require({g.dtype, beta.dtype} <= {torch.bfloat16, torch.float32}, "g, beta: BF16 or float32")
    require(initial_state.dtype == torch.float32, "the initial state must be float32")
    widths = k.shape[-1], v.shape[-1]
    require(all(n % 16 == 0 and n <= 256 for n in widths), "K and V: multiples of 16 up to 256")
    spans = list(itertools.pairwise(map(int, cu_seqlens)))
    chunks = [(i, n) for i, (a, b) in enumerate(spans) for n in range(-((a - b) // chunk_size))]
    require(chunk_size in (64, 128), "chunks have 64 or 128 tokens")
    require(list(options["chunk_indices"]) == [*itertools.chain(*chunks)], "chunk_indices")
    require(len(initial_state) == len(spans), "one initial state for each sequence")
    tokens, final = _tokens(q, k, v, g, beta, scale, options), initial_state.clone()
    out = torch.zeros_like(v)
    for i, span in enumerate(spans):
        for t in range(*span):
            out[0, t], final[i] = _step(final[i], *tokens[t])
    return out, final


KERNELS = (recurrent_kda, chunk_kda_fwd)
