"""Tell from a gated MLP's weights whether it can make a massive activation (Sun et al., 2024).

A few MLPs make one input of their second matrix hundreds of times its usual size, above all on the
first token. Rounded to int8 beside it, that token's other inputs are lost.
"""

import torch

# On five models each layer that was seen to get such an input had a gain above this.
THRESHOLD = 10.0
_CHANNELS = 32


def gains(norms: torch.Tensor) -> torch.Tensor:
    """Return each channel's gain over the median's, for an MLP or a stack of them.

    The last dimension of `norms` has the lengths of the gate's rows, then of the up projection's.
    A channel's gain is their product. Padding has none, and does not count.
    """
    gate, up = norms.chunk(2, dim=-1)
    products = gate * up
    medians = products.where(products > 0, torch.nan).nanmedian(-1, keepdim=True).values
    return (products / medians).nan_to_num(0)


def peak_gain(norms: torch.Tensor) -> float:
    return float(gains(norms).max())


def loudest_channels(norms: torch.Tensor) -> torch.Tensor:
    """Their number is fixed, so that a graph can take other channels after a reload."""
    each = gains(norms)
    return each.topk(min(_CHANNELS, len(each))).indices
