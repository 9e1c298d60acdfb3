"""The 310P's gated delta net. These follow vllm-ascend's calls, not a schema."""

import itertools

import torch

from tests.support.ascend.operators import delta_net


def npu_causal_conv1d_310(x, weight, bias, conv_states, query_start_loc, cache_indices, **rest):
    slots = cache_indices.view(len(cache_indices), -1)[:, 0]
    starts = range(len(x) + 1) if query_start_loc is None else query_start_loc
    if rest["run_mode"] == 0:
        started = rest["initial_state_mode"]
        return delta_net.causal_conv1d_fn(x, weight, bias, conv_states, starts, slots, started)
    out, accepted = torch.zeros_like(x), rest["num_accepted_tokens"]
    return delta_net.causal_conv1d_update(
        x, conv_states, weight, bias, slots, starts, out, accepted
    )


def npu_recurrent_gated_delta_rule_310(query, key, value, state, g, beta, scale_value, **rest):
    lengths = torch.nn.functional.pad(rest["actual_seq_lengths"], (1, 0))
    slots, accepted = rest["ssm_state_indices"], rest["num_accepted_tokens"]
    return delta_net.recur(query, key, value, state, g, beta, scale_value, lengths, slots, accepted)


def chunk_gated_delta_rule_fwd_h_vllm(k, w, u, g, initial_state, chunk_size, cu_seqlens, **_):
    """Return the state before each chunk, the corrected values, and each sequence's last state.

    Tensors are 1 x heads x tokens x width, and `g` is summed within each chunk.
    """
    k = k.repeat_interleave(u.shape[1] // k.shape[1], 1)  # Value heads may share a key head.
    before, values, final = [], torch.zeros_like(u), initial_state.float().clone()
    for state, (start, end) in zip(final, itertools.pairwise(cu_seqlens), strict=True):
        for at in range(start, end, chunk_size):
            chunk = 0, slice(None), slice(at, at + chunk_size)
            before.append(state.clone())
            values[chunk] = u[chunk] - w[chunk].float() @ state
            decay = g[chunk][:, -1:, None]
            keys = k[chunk] * (decay - g[chunk][..., None]).exp()
            state[:] = state * decay.exp() + keys.mT @ values[chunk].float()
    return torch.stack(before, 1)[None], values, final


def chunk_fwd_o_vllm(q, k, v, h, scale, g, chunk_size, **_):
    q, k = (x.repeat_interleave(v.shape[1] // x.shape[1], 1) for x in (q, k))
    q, k, values, g = (x.float().unflatten(2, (-1, chunk_size)) for x in (q, k, v, g[..., None]))
    within = (q @ k.mT * (g - g.mT).clamp(max=0).exp()).tril() @ values
    return (scale * (q * g.exp() @ h + within)).flatten(2, 3).to(v.dtype)


KERNELS = (
    npu_causal_conv1d_310,
    npu_recurrent_gated_delta_rule_310,
    chunk_gated_delta_rule_fwd_h_vllm,
    chunk_fwd_o_vllm,
)
