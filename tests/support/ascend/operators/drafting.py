"""A stand-in for the vendor's operator that lays out a draft model's first pass.

It follows vLLM's Triton kernel of the same name, without the shift and the parallel drafts.
"""

import torch


def npu_copy_and_expand_eagle_inputs(
    tokens, positions, next_tokens, starts, ends, padding, parallel_token, slots, shift, total
):
    assert (slots, shift) == (1, False)
    out_tokens = torch.full((total,), padding, dtype=torch.int32)
    out_positions, rejected = torch.zeros(total, dtype=torch.int32), torch.ones(total).bool()
    sampled = []
    for request, (start, end) in enumerate(zip(starts.tolist(), ends.tolist(), strict=False)):
        kept = slice(start + request, end + request + 2)
        out_tokens[kept] = torch.cat([tokens[start : end + 1], next_tokens[request, None]])
        out_positions[kept] = positions[start] + torch.arange(end - start + 2)
        rejected[kept] = False
        sampled.append(kept.stop - 1)
    indices = torch.tensor(sampled, dtype=torch.int32)
    return out_tokens, out_positions, rejected, torch.zeros_like(rejected), indices, None
