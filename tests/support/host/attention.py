"""Stand-ins for vLLM's CPU operators: attention over a paged cache."""

import itertools

import torch

from tests.support.host.library import operator


@operator(
    "(int requests, int heads, int kv_heads, int size, Tensor lengths, ScalarType dtype, "
    "Tensor starts, bool causal, int window, str isa, bool split, Tensor? each, str kind) -> Tensor"
)
def get_scheduler_metadata(*_):
    return torch.empty(0)


@operator(
    "(Tensor k, Tensor v, Tensor! keys, Tensor! values, Tensor slots, str isa, "
    "float k_scale, float v_scale, str kind) -> ()"
)
def cpu_attn_reshape_and_cache(k, v, keys, values, slots, *_):
    (tokens,) = torch.where(slots[: len(k)] >= 0)
    block, offset = slots[tokens] // keys.shape[2], slots[tokens] % keys.shape[2]
    keys[block, :, offset], values[block, :, offset] = k[tokens], v[tokens]


@operator(
    "(Tensor q, Tensor keys, Tensor values, Tensor! out, Tensor starts, Tensor lengths, "
    "float scale, bool causal, Tensor? alibi, SymInt window, Tensor table, float softcap, "
    "Tensor plan, Tensor? sinks, Tensor? each, float k_scale, float v_scale, str kind) -> ()"
)
def cpu_attention_with_kv_cache(
    q, keys, values, out, starts, lengths, scale, causal, alibi, window, table, softcap, *rest
):
    assert rest[1:3] == (None, None), "the double lacks sinks, and a mask for each request"
    spans = itertools.pairwise(starts.tolist())
    for (start, end), length, blocks in zip(spans, lengths.tolist(), table, strict=False):
        if start == end:
            continue
        k, v = (_cached(x, blocks, length, heads=q.shape[1]) for x in (keys, values))
        scores = q[start:end].transpose(0, 1).float() @ k.mT * scale
        if softcap:
            scores = (scores / softcap).tanh() * softcap
        behind = torch.arange(length - (end - start), length)[:, None] - torch.arange(length)
        if alibi is not None:
            scores -= alibi[:, None, None] * behind
        hidden = (behind < 0) & causal | (behind.abs() >= (window if window > 0 else length))
        out[start:end] = (scores.masked_fill(hidden, -torch.inf).softmax(-1) @ v).transpose(0, 1)


def _cached(cache, blocks, length, heads):
    """Return one request's entries as heads x tokens x size."""
    used = cache[blocks[: -(-length // cache.shape[2])]]
    entries = used.transpose(0, 1).flatten(1, 2)[:, :length].float()
    return entries.repeat_interleave(heads // len(entries), 0)


@operator("(Tensor! out, Tensor q, Tensor cache, float scale, Tensor table, Tensor lengths) -> ()")
def mla_decode_kvcache(out, q, cache, scale, table, lengths):
    for row, length in enumerate(lengths.tolist()):
        (latents,) = _cached(cache[:, None], table[row], length, heads=1)
        out[row] = (q[row].float() @ latents.T * scale).softmax(-1) @ latents[:, : out.shape[-1]]
