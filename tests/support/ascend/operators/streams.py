"""Hyper-connections, which mix four residual streams. The limits are those of their bindings."""

import torch

from tests.support.npu_double import require


def npu_hc_pre_v2(x, hc_fn, hc_scale, hc_base, hc_mult, hc_sinkhorn_iters, norm_eps, hc_eps):
    """Return a block's input, the weights of its output in each stream, and the streams' mix."""
    require(x.dtype == torch.bfloat16, "x must be BF16")
    require(hc_fn.dtype == hc_scale.dtype == hc_base.dtype == torch.float32, "weights: float32")
    require(hc_mult == x.shape[-2] == 4, "there must be four streams")
    require(hc_fn.shape == (24, 4 * x.shape[-1]), "hc_fn must be 24 x the streams' width")
    flat = x.float().flatten(-2)
    logits = flat @ hc_fn.T * (flat.square().mean(-1, keepdim=True) + norm_eps).rsqrt()
    parts = zip(logits.split([4, 4, 16], -1), hc_scale, hc_base.split([4, 4, 16]), strict=True)
    read, write, mix = (part * scale + base for part, scale, base in parts)
    mix = mix.unflatten(-1, (4, 4)).softmax(-1) + hc_eps
    for dim in (-2, *(-1, -2) * (hc_sinkhorn_iters - 1)):
        mix = mix / (mix.sum(dim, keepdim=True) + hc_eps)
    y = ((read.sigmoid() + hc_eps)[..., None] * x).sum(-2)
    return y.to(x.dtype), 2 * write.sigmoid(), mix


def npu_hc_post(x, residual, post, comb):
    require((x.ndim, residual.ndim, post.ndim, comb.ndim) == (3, 4, 3, 4), "inputs need a batch")
    require(x.dtype == residual.dtype and post.dtype == comb.dtype, "dtypes must agree")
    require(x.shape[:2] == residual.shape[:2] == post.shape[:2], "tokens must agree")
    mixed = comb.float().mT @ residual.float()
    return (post[..., None].float() * x[..., None, :] + mixed).to(x.dtype)


KERNELS = (npu_hc_pre_v2, npu_hc_post)
