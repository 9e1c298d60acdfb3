"""Keys and values as int8 with one static scale a head. Tensors are (tokens, heads, width).

Each head is rotated, so that no channel stands out. A scale can then follow from a vector's
length, which RoPE keeps at every position: a short pass covers a long context too.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from vllm_ext_ascend.kernels.rotating import times_blocks
from vllm_ext_ascend.weights.rotation import norm_of_rotation, rotation_matrix

# Codes reach this many times the root mean square of the longest vector that was seen.
MARGIN = 5.0
PASSES, PASS_TOKENS = 8, 128
_CAUSAL = 3


def sample(vocabulary: int, tokens: int = PASS_TOKENS) -> list[list[int]]:
    """Return the prompts from which the scales are taken. They are the same in every process."""
    seeded = torch.Generator().manual_seed(0)
    return torch.randint(vocabulary, (PASSES, tokens), generator=seeded, device="cpu").tolist()


class Coding:
    """One layer's. Its tensors are only ever written in place, since graphs hold their addresses.

    Most heads attend mainly to the first token, whose value is tiny and much the same for any
    token. So values are held as their difference from it, and it is added to the output.
    """

    def __init__(self, heads: int, width: int, dtype: torch.dtype, device: torch.device) -> None:
        block = width & -width
        turn = torch.block_diag(*[rotation_matrix(block, signs=1)] * (width // block))
        self._turn = turn.to(device, dtype)
        self._counter = (turn / norm_of_rotation(block) ** 2).to(device, dtype)
        self._offset = torch.zeros(heads, width, dtype=dtype, device=device)
        # Of keys and of values: for rounding, and again in the form that attention takes.
        self._steps = torch.ones(2, heads, dtype=torch.float32, device=device).unbind()
        self.scales = torch.ones(2, heads, 1, width, dtype=dtype, device=device).unbind()

    def forget(self) -> None:
        """The old offset would change the next pass's roundings, and so its scales."""
        self._offset.zero_()

    def fit(self, keys: Sequence[Tensor], values: Sequence[Tensor]) -> bool:
        """Each is one prompt's, as the model made them. Return whether all were finite."""
        self._offset.copy_(torch.stack([each[0] for each in values]).float().mean(0))
        turned = self.stored(torch.cat([*keys]), torch.cat([*values]))
        for x, steps, scales in zip(turned, self._steps, self.scales, strict=True):
            longest = x.float().square().mean(-1).amax(0).sqrt()
            step = (longest * MARGIN / 127).clamp(min=torch.finfo(scales.dtype).tiny)
            scales.copy_(step[:, None, None].expand_as(scales))
            steps.copy_(scales[:, 0, 0])
        return bool(torch.cat(self._steps).isfinite().all())

    def query(self, query: Tensor) -> Tensor:
        return times_blocks(query, self._counter)

    def stored(self, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        return times_blocks(key, self._turn), times_blocks(value - self._offset, self._turn)

    def codes(self, *stored: Tensor) -> list[Tensor]:
        import torch_npu

        return [
            torch_npu.npu_quantize(x, steps, None, torch.int8, axis=1, div_mode=True)
            for x, steps in zip(stored, self._steps, strict=True)
        ]

    def decoded(self, *codes: Tensor) -> list[Tensor]:
        return [x.to(s.dtype) * s[:, 0] for x, s in zip(codes, self.scales, strict=True)]

    def restore(self, output: Tensor) -> None:
        """Turn attention's output back, in place. A head's weights sum to one."""
        groups = len(self._offset), -1
        plain = times_blocks(output, self._counter.T).unflatten(1, groups)
        torch.add(plain, self._offset[:, None], out=output.unflatten(1, groups))


def attend_to_prompts(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    ends: tuple[list[int], list[int]],
    mask: Tensor,
    scale: float,
) -> Tensor:
    """`ends` are those of each prompt's queries and of its keys."""
    import torch_npu

    return torch_npu.npu_fused_infer_attention_score(
        query,
        key,
        value,
        atten_mask=mask,
        input_layout="TND",
        actual_seq_lengths=ends[0],
        actual_seq_lengths_kv=ends[1],
        num_heads=query.shape[1],
        num_key_value_heads=key.shape[1],
        scale=scale,
        sparse_mode=_CAUSAL,
    )[0]


def write_nz(codes: Sequence[Tensor], caches: Sequence[Tensor], slots: Tensor) -> None:
    import torch_npu

    torch_npu.npu_scatter_pa_kv_cache(*codes, *caches, slots, cache_mode="PA_NZ")
