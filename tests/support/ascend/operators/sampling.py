"""The NPU double's operator for sampling."""

import torch

from tests.support.npu_double import operator, require


@operator
def npu_top_k_top_p(chip, logits, p, k):
    require(p is not None or k is not None, "p or k must be given")
    ranked, order = logits.sort(-1)
    if k is not None:
        least = ranked.gather(-1, logits.shape[-1] - k.long()[:, None])
        ranked = ranked.masked_fill(ranked < least, -torch.inf)
    if p is not None:
        dropped = ranked.softmax(-1).cumsum(-1) <= 1 - p[:, None]
        dropped[:, -1] = False
        ranked = ranked.masked_fill(dropped, -torch.inf)
    return ranked.scatter(-1, order, ranked)
