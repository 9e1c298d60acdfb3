"""Products and lookups on compressed matrices: tensors in, tensors out.

Both are torch operators, so `torch.compile` treats them as opaque and a compiled graph does not
depend on the backend behind them. `formats` describes the operands.
"""

import torch

from vllm_ext_ascend.ops.backends import backend_for
from vllm_ext_ascend.ops.formats import check_operands, check_table

__all__ = ["backend_for", "embedding", "linear"]


def linear(
    x: torch.Tensor,
    weight: torch.Tensor,
    scale: torch.Tensor,
    bias: torch.Tensor | None = None,
    *,
    int4: bool,
) -> torch.Tensor:
    """Return `x @ W.T + bias` in the dtype of `x`, for an int4, FP8 or int8 matrix W."""
    return torch.ops.ext_ascend.linear.default(x, weight, scale, bias, int4)


def embedding(
    ids: torch.Tensor, weight: torch.Tensor, scale: torch.Tensor, dtype: torch.dtype
) -> torch.Tensor:
    """Return the rows of an FP8 table that `ids` name."""
    return torch.ops.ext_ascend.embedding.default(ids, weight, scale, dtype)


def _linear(
    x: torch.Tensor,
    weight: torch.Tensor,
    scale: torch.Tensor,
    bias: torch.Tensor | None,
    int4: bool,
) -> torch.Tensor:
    check_operands(x, weight, scale, bias, int4)
    return backend_for(x.device).linear(x, weight, scale, bias, int4)


def _embedding(
    ids: torch.Tensor, weight: torch.Tensor, scale: torch.Tensor, dtype: torch.dtype
) -> torch.Tensor:
    check_table(ids, weight, scale)
    return backend_for(weight.device).embedding(ids, weight, scale, dtype)


def _fake_linear(x: torch.Tensor, weight: torch.Tensor, *_: object) -> torch.Tensor:
    return x.new_empty((*x.shape[:-1], weight.shape[0]))


def _fake_embedding(
    ids: torch.Tensor, weight: torch.Tensor, scale: torch.Tensor, dtype: torch.dtype
) -> torch.Tensor:
    return weight.new_empty((*ids.shape, weight.shape[1]), dtype=dtype)


# The low-level interface, because `torch.library.custom_op` costs several times more a call.
_library = torch.library.Library("ext_ascend", "DEF")
_library.define("linear(Tensor x, Tensor weight, Tensor scale, Tensor? bias, bool int4) -> Tensor")
_library.define("embedding(Tensor ids, Tensor weight, Tensor scale, ScalarType dtype) -> Tensor")
_library.impl("linear", _linear, "CompositeExplicitAutograd")
_library.impl("embedding", _embedding, "CompositeExplicitAutograd")
torch.library.register_fake("ext_ascend::linear", _fake_linear, lib=_library)
torch.library.register_fake("ext_ascend::embedding", _fake_embedding, lib=_library)
