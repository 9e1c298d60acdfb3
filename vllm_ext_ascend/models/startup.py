"""What the front end settles before a worker builds Qwen3-Next or LongCat-Flash."""

from pathlib import Path

from vllm.config import VllmConfig
from vllm.platforms import current_platform

from vllm_ext_ascend.draft.spec import uses_mtp
from vllm_ext_ascend.files.shards import FLOATS, Checkpoint
from vllm_ext_ascend.models import loaders
from vllm_ext_ascend.models.longcat import config as longcat_config
from vllm_ext_ascend.models.mtp_tensors import inventory
from vllm_ext_ascend.models.qwen3_next import NPU_LAYERS


def prepare(config: VllmConfig) -> None:
    architecture = config.model_config.architecture
    longcat, mtp = architecture == "LongcatFlashForCausalLM", uses_mtp(config)
    if longcat:
        longcat_config.prepare(config)
    qwen3_next = architecture == "Qwen3NextForCausalLM"
    if qwen3_next and current_platform.device_name == "npu" and _sees_every_write(config):
        setattr(config.model_config.hf_config, NPU_LAYERS, True)
    if mtp and (longcat or qwen3_next):
        _check_mtp_tensors(config)


def _sees_every_write(config: VllmConfig) -> bool:
    """A folded norm must hear of each change to its weight."""
    if config.model_config.enable_sleep_mode or config.weight_transfer_config:
        return False
    return all(map(loaders.builds_through_hook, (config.load_config, loaders.of_drafter(config))))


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
