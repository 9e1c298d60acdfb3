"""Stand-ins for vLLM's CPU operators: the gated delta net, one token at a time."""

import itertools

import torch
from torch.nn import functional

from tests.support.host.library import operator

_STEP = (
    "(Tensor log_a, Tensor bias, Tensor q, Tensor k, Tensor v, Tensor a, Tensor b, Tensor! states, "
    "Tensor slots, {}Tensor starts, bool normed, float beta, float threshold) -> Tensor"
)


def _gates(log_a, a, b, bias):
    decay = -log_a.float().exp() * functional.softplus(a.float() + bias.float())
    return decay, b.float().sigmoid()


def _delta_rule(q, k, v, decay, beta, states, starts, read, written):
    """Request r starts from the state `read[r]`, and after its token t saves to `written(r, t)`."""
    dtype = v.dtype
    q, k, v = (x.reshape(-1, *x.shape[-2:]).float() for x in (q, k, v))
    q, k = (x * (x.square().sum(-1, True) + 1e-6).rsqrt() for x in (q, k))
    q, k = (x.repeat_interleave(v.shape[1] // x.shape[1], 1) for x in (q * q.shape[-1] ** -0.5, k))
    decay, beta = decay.reshape(v.shape[:2]).exp(), beta.reshape(v.shape[:2]).float()
    out = torch.zeros_like(v)
    for request, (start, end) in enumerate(itertools.pairwise(starts.tolist())):
        state = states[read[request]].float().reshape(v.shape[1], k.shape[2], -1)
        for t in range(start, end):
            state = state * decay[t, :, None, None]
            change = (v[t] - (k[t, :, None] @ state)[:, 0]) * beta[t, :, None]
            state = state + k[t, :, :, None] * change[:, None]
            out[t] = (q[t, :, None] @ state)[:, 0]
            states[written(request, t - start)] = state.view(states.shape[1:]).to(states.dtype)
    return out.to(dtype)


@operator("(Tensor log_a, Tensor a, Tensor b, Tensor bias) -> (Tensor, Tensor)")
def fused_gdn_gating_cpu(log_a, a, b, bias):
    return tuple(gate[None] for gate in _gates(log_a, a, b, bias))


@operator(
    "(Tensor q, Tensor k, Tensor v, Tensor decay, Tensor beta, Tensor! states, bool final, "
    "Tensor starts, bool head_first, bool normed, Tensor slots, float eps, "
    "Tensor? offsets=None, Tensor? checkpoints=None) -> (Tensor, Tensor)"
)
def chunk_gated_delta_rule_cpu(
    q, k, v, decay, beta, states, final, starts, head_first, normed, slots, eps, offsets=None, *_
):
    assert normed and not head_first
    assert offsets is None or not offsets.any(), "the double saves no state within a prompt"
    out = _delta_rule(q, k, v, decay, beta, states, starts, slots, lambda r, _: slots[r])
    return out[None], torch.empty(0)


@operator(_STEP.format(""))
def fused_sigmoid_gating_delta_rule_update_cpu(
    log_a, bias, q, k, v, a, b, states, slots, starts, *_
):
    gates = _gates(log_a, a, b, bias)
    return _delta_rule(q, k, v, *gates, states, starts, slots, lambda r, _: slots[r])[:, None]


@operator(_STEP.format("Tensor accepted, "))
def fused_sigmoid_gating_delta_rule_update_spec_cpu(
    log_a, bias, q, k, v, a, b, states, slots, accepted, starts, *_
):
    gates, last = _gates(log_a, a, b, bias), slots[torch.arange(len(slots)), accepted - 1]
    return _delta_rule(q, k, v, *gates, states, starts, last, lambda r, t: slots[r, t])


@operator(
    "(Tensor x, Tensor! states, Tensor weight, Tensor? bias, str? activation, Tensor? slots, "
    "Tensor? starts, SymInt padding) -> Tensor"
)
def causal_conv1d_update_cpu_vec(x, states, weight, bias, activation, slots, starts, padding):
    assert starts is None and x.dim() == 2, "the double takes one token for each request"
    kept, live = weight.shape[1] - 1, slots != padding
    window = torch.cat([states[slots, :, :kept], x[..., None].to(states.dtype)], -1)
    states[slots[live], :, :kept] = window[live, :, 1:]
    out = (window.float() * weight.float()).sum(-1) + (0 if bias is None else bias.float())
    return (functional.silu(out) if activation else out).to(x.dtype)
