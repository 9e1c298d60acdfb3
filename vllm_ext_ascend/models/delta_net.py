"""Give Qwen's gated delta net, a recurrent kind of attention, dtypes that Ascend's kernels take.

Those take BF16 inputs alone, and a state in BF16 or float32. vllm-ascend does not cast for them, so
it would load a float16 model and then fail on a request. The 310P has float16 kernels of its own.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from vllm.platforms import current_platform

from vllm_ext_ascend.errors import InputError
from vllm_ext_ascend.logs import logger
from vllm_ext_ascend.models.wemm import is_wemm
from vllm_ext_ascend.planning.refusals import has_qwens_delta_net
from vllm_ext_ascend.plugin import versions

if TYPE_CHECKING:
    from vllm.config import VllmConfig


def choose_dtype(
    original: Callable[..., torch.dtype],
    model_id: str,
    config: Any,
    dtype: str | torch.dtype,
    **options: Any,
) -> torch.dtype:
    """A drafter comes here too, with its target's dtype as if the user had given it."""
    usual = original(model_id, config, dtype, **options)
    if usual == torch.bfloat16 or not _needs_bf16(config, options["is_pooling_model"]):
        return usual
    name = str(usual).removeprefix("torch.")
    if str(dtype).lower() != "auto":
        raise InputError(
            f"{model_id} has a gated delta net, which this NPU cannot run in {name}; pass "
            "--dtype bfloat16"
        )
    logger.info(
        "%s runs in bfloat16, not %s: this NPU's kernels for its gated delta net need that",
        *(model_id, name),
    )
    return torch.bfloat16


def check_state(config: "VllmConfig") -> None:
    model, cache = config.model_config, config.cache_config
    if model is None or not _needs_bf16(model.hf_config, model.runner_type == "pooling"):
        return
    cause = "this NPU cannot hold the state of a gated delta net in float16"
    if cache.mamba_ssm_cache_dtype == "float16":  # The checkpoint's config may have chosen it.
        raise InputError(f"{cause}; pass --mamba-ssm-cache-dtype float32")
    if (cache.mamba_ssm_cache_dtype, cache.mamba_cache_dtype) == ("auto", "float16"):
        raise InputError(f"{cause}; drop --mamba-cache-dtype")


def _needs_bf16(config: Any, pooling: bool) -> bool:
    on_npu = current_platform.device_name == "npu"
    if not (on_npu and has_qwens_delta_net(config.get_text_config().to_dict())):
        return False
    if pooling and versions.prefills_float16_delta_nets() and not is_wemm(vars(config)):
        return False  # It has no decoding steps, so stock serves it, and its answers must stay.
    from vllm_ascend.device.hardware_profile import HardwareCapability, get_current_hardware_profile

    # Unlike `chip()`, this does not open the device in the front end.
    return not get_current_hardware_profile().supports(HardwareCapability.GDN_COMPATIBILITY)
