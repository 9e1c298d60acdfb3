"""Find NaN and infinity in checkpoint tensors, without a full-size temporary."""

import torch

from vllm_ext_ascend.errors import InputError


def check_values(name: str, tensor: torch.Tensor) -> None:
    if not tensor.is_floating_point() or not tensor.numel():
        return
    if tensor.dtype == torch.float8_e4m3fn:
        # Its only non-finite codes are 0x7F and 0xFF, the largest signed and unsigned bytes.
        bad = tensor.view(torch.int8).max() == 0x7F or tensor.view(torch.uint8).max() == 0xFF
    elif tensor.element_size() == 1:
        return
    else:
        extremes = torch.stack(tensor.aminmax())
        # Other tensors, such as masks and clipping bounds, may be infinite by design.
        strict = name.endswith(("weight", "weight_scale", ".scales"))
        bad = (~extremes.isfinite() if strict else extremes.isnan()).any()
    if bad:
        raise InputError(f"{name} holds NaN or infinity; restore it from a sound copy")
