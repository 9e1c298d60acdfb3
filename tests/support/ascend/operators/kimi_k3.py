"""Kimi-K3's attention residuals, by vllm-ascend's C++ checks, and the copies of its states."""

import sys

import torch

from tests.support.npu_double import require


def _normed(x, weight, epsilon):
    return torch.rms_norm(x.float(), weight.shape, weight.float(), epsilon)


def attn_res_fwd(
    prefix_sum,
    addend,
    block_residual,
    proj_weight,
    norm_weight,
    norm_eps,
    num_valid_blocks,
    output_norm_weight=None,
    output_norm_eps=1e-5,
    block_write_idx=-1,
    return_materialized=False,
    mix=True,
    optimize_prefill=False,
):
    tokens, slots, width = block_residual.shape
    whole = [
        x
        for x in (prefix_sum, addend, proj_weight, norm_weight, output_norm_weight)
        if x is not None
    ]
    require({x.dtype for x in (*whole, block_residual)} == {torch.bfloat16}, "inputs must be BF16")
    require(all(x.is_contiguous() for x in whole), "the prefix and the weights must be contiguous")
    require(prefix_sum.shape == (tokens, width), "invalid prefix/bank shape")
    require((proj_weight.shape, norm_weight.shape) == ((1, width), (width,)), "invalid weights")
    require(0 <= num_valid_blocks <= slots and block_write_idx < slots, "invalid extent or slot")
    out = total = prefix_sum if addend is None else prefix_sum + addend
    if mix and num_valid_blocks:
        sums = torch.cat([block_residual[:, :num_valid_blocks], total[:, None]], 1).float()
        shares = (_normed(sums, norm_weight, norm_eps) @ proj_weight.float().T).softmax(1)
        out = (shares * sums).sum(1).bfloat16()
    if block_write_idx >= 0:
        block_residual[:, block_write_idx] = total
    mixed = out if return_materialized else None
    if output_norm_weight is not None:
        out = _normed(out, output_norm_weight, output_norm_eps).bfloat16()
    return out, total, mixed


def attn_res_fwd_with_expert_add(prefix_sum, shared, routed, *rest, **options):
    require(sys.modules["torch_npu"].chip in ("A3", "950"), "the kernel is for the A3 and the 950")
    require(prefix_sum.shape == shared.shape == routed.shape, "the three sums must be alike")
    return attn_res_fwd(prefix_sum, shared + routed, *rest, **options)[:2]


def copy_states_in_torch(plans):
    """vllm-ascend's plan wants a device named "npu", and a compiled kernel that takes addresses."""

    class StateCopyDouble(plans.StridedKDAFallbackPlan):
        @classmethod
        def prepare(cls, state, max_selected):
            require(state.ndim == 4 and state[0].is_contiguous(), "each state must be dense")
            return cls()

        def seal(self):
            pass

        def _copy(self, state, packed, indices, *, to_cache):
            valid = (indices >= 0) & (indices < len(state))
            if to_cache:
                state[indices[valid].long()] = packed[valid]
            else:
                packed.zero_()[valid] = state[indices[valid].long()]

    plans.StridedKDAFallbackPlan = StateCopyDouble


KERNELS = (attn_res_fwd, attn_res_fwd_with_expert_add)
