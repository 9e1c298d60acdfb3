"""What the front end settles before a worker builds Qwen3-Next or LongCat-Flash."""

from pathlib import Path

from vllm.config import VllmConfig
from vllm.platforms import current_platform

from vllm_ext_ascend import compat, cpu_patches
from vllm_ext_ascend.draft.spec import uses_mtp
from vllm_ext_ascend.errors import InputError
from vllm_ext_ascend.files.shards import FLOATS, Checkpoint
from vllm_ext_ascend.models import loaders, norms
from vllm_ext_ascend.models.longcat import config as longcat_config
from vllm_ext_ascend.models.mtp_tensors import inventory


def prepare(config: VllmConfig) -> None:
    architecture = config.model_config.architecture
    longcat, mtp = architecture == "LongcatFlashForCausalLM", uses_mtp(config)
    if longcat:
        longcat_config.prepare(config)
    if qwen3_next := architecture == "Qwen3NextForCausalLM":
        norms.plan(config)
    if mtp and (longcat or qwen3_next):
        _check_mtp_tensors(config)
    if current_platform.is_cpu() and (mtp or longcat) and compat.takes_cpu_patches():
        _check_cpu_engine(config)


def _check_mtp_tensors(config: VllmConfig) -> None:
    """Spare the wait for the target's weights. Other sources are checked as the drafter loads."""
    source = config.speculative_config.draft_model_config.model
    plain = loaders.of_drafter(config).load_format in ("auto", "safetensors")
    if not plain or not any(Path(source).glob("*.safetensors")):
        return
    checkpoint = Checkpoint(source)
    tensors = inventory(config.model_config.hf_config)
    for name in checkpoint.shard_of:
        if name.startswith(tensors.prefix):
            header = checkpoint.header(name)
            tensors.add(name, header.shape, header.dtype in FLOATS)
    tensors.check_complete()


def _check_cpu_engine(config: VllmConfig) -> None:
    from vllm.triton_utils import HAS_TRITON

    if names := cpu_patches.pending(cpu_patches.engine_root()):
        feature = "MTP" if uses_mtp(config) else "LongCat-Flash"
        raise InputError(
            f"{feature} needs patches to vLLM's CPU backend ({', '.join(names)}); "
            f"run `{cpu_patches.COMMAND}`"
        )
    if config.cache_config.mamba_cache_mode == "align" and not HAS_TRITON:
        raise InputError(
            "vLLM's CPU backend has no kernels for MTP with prefix caching on a hybrid model; "
            "pass --no-enable-prefix-caching"
        )
