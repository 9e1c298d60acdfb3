"""What the front end settles before a worker builds Qwen3-Next or LongCat-Flash."""

from pathlib import Path

from vllm.config import VllmConfig

from vllm_ext_ascend.draft.spec import uses_mtp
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
