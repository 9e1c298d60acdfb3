"""The gated delta net's kernels in `fla_npu`. These follow vllm-ascend's calls, not a schema.

The recurrent kernel's dtypes are those of its definition in flash-linear-attention-npu. That the
chunked one takes BF16 alone is vllm-ascend 0.35's word.
"""

import itertools

import torch
from torch.nn import functional

from tests.support.npu_double import require


def _spans(starts):
    pairs = itertools.pairwise(map(int, starts))
    return [(i, slice(start, end)) for i, (start, end) in enumerate(pairs) if end > start]


def _skipped(accepted, i):
    return 0 if accepted is None else int(accepted[i]) - 1


def _convolve(past, x, weight, bias):
    """Return the SiLU of the convolution, and the inputs with their past."""
    both = torch.cat([past.to(x.dtype), x])
    out = (both.float().unfold(0, len(weight), 1) * weight.T.float()).sum(-1)
    return functional.silu(out if bias is None else out + bias).to(x.dtype), both


def causal_conv1d_fn(
    x, weight, bias, conv_states, query_start_loc, cache_indices, has_initial_state, **rest
):
    out, past = torch.zeros_like(x), len(weight) - 1
    for i, span in _spans(query_start_loc):
        state = conv_states[int(cache_indices[i])]
        before = state[:past] if has_initial_state[i] else torch.zeros_like(state[:past])
        out[span], both = _convolve(before, x[span], weight, bias)
        state[:past] = both[-past:]
    heads = rest.get("head_num")
    return out.unflatten(1, (heads, -1)).transpose(0, 1).contiguous() if heads else out


def causal_conv1d_update(
    x,
    states,
    weight,
    bias,
    conv_state_indices,
    query_start_loc,
    out=None,
    num_accepted_tokens=None,
    **_,
):
    out, past = torch.zeros_like(x) if out is None else out, len(weight) - 1
    for i, span in _spans(query_start_loc):
        state, skip = states[int(conv_state_indices[i])], _skipped(num_accepted_tokens, i)
        out[span], both = _convolve(state[skip : skip + past], x[span], weight, bias)
        state[: len(both) - 1] = both[1:]
    return out


def _steps(q, k, v, g, beta, state, scale):
    """Yield each token's output and state, which is heads x value width x key width."""
    q, k = (x.float().repeat_interleave(v.shape[1] // x.shape[1], 1) for x in (q, k))
    for t in range(len(v)):
        state = state.float() * g[t].float().exp()[:, None, None]
        change = (v[t].float() - (state @ k[t][..., None])[..., 0]) * beta[t].float()[:, None]
        state = state + change[..., None] * k[t][:, None]
        yield (state @ q[t][..., None])[..., 0] * scale, state


def _require_bf16(q, k, v):
    require(q.dtype == k.dtype == v.dtype == torch.bfloat16, "query, key and value must be BF16")


def recurrent_gated_delta_rule(q, k, v, states, g, beta, **rest):
    _require_bf16(q, k, v)
    dtypes = {states.dtype, g.dtype, beta.dtype}
    require(dtypes <= {torch.bfloat16, torch.float32}, "state, g and beta: BF16 or float32")
    return recur(q, k, v, states, g, beta, **rest)


def recur(
    q, k, v, states, g, beta, scale, actual_seq_lengths, ssm_state_indices, num_accepted_tokens=None
):
    out = torch.zeros_like(v)
    for i, span in _spans(actual_seq_lengths.cumsum(0)):
        # A slot for each token of the batch, or from 0.35 a row of slots for each request.
        slots = ssm_state_indices[i if ssm_state_indices.ndim == 2 else slice(span.start, None)]
        first = states[int(slots[_skipped(num_accepted_tokens, i)])]
        steps = _steps(q[span], k[span], v[span], g[span], beta[span], first, scale)
        for t, (row, state) in enumerate(steps):
            out[span.start + t], states[int(slots[t])] = row, state
    return out


def chunk_gated_delta_rule_fwd(q, k, v, g, beta, initial_state, cu_seqlens, scale, **rest):
    _require_bf16(q, k, v)
    q, k, v = (x[0].transpose(0, 1) if rest["layout"] == "BNSD" else x[0] for x in (q, k, v))
    if rest["use_qk_l2norm_in_kernel"]:
        q, k = (functional.normalize(x.float(), dim=-1) for x in (q, k))
    if rest.get("use_beta_sigmoid_in_kernel"):
        beta = beta.float().sigmoid()
    out, final = torch.zeros(v.shape, dtype=v.dtype), initial_state.clone()
    states = final if rest["state_v_first"] else final.mT
    for i, span in _spans(cu_seqlens):
        steps = _steps(q[span], k[span], v[span], g[0, span], beta[0, span], states[i], scale)
        for t, (row, state) in enumerate(steps, span.start):
            out[t], states[i] = row, state
    return out[None], final


KERNELS = (
    causal_conv1d_fn,
    causal_conv1d_update,
    recurrent_gated_delta_rule,
    chunk_gated_delta_rule_fwd,
)
