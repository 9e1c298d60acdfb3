"""What changes as vLLM starts on a WeMM. Every model passes through here."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from vllm_ext_ascend.errors import InputError
from vllm_ext_ascend.models.wemm import BACKBONE, MODE, dimensions, is_wemm

if TYPE_CHECKING:
    from vllm.config import ModelConfig, VllmConfig


def _applies(model: "ModelConfig | None") -> bool:
    return model is not None and is_wemm(vars(model.hf_config))


def check_config(config: "VllmConfig") -> None:
    model = config.model_config
    if not _applies(model):
        return
    if model.runner_type != "pooling":
        raise InputError("WeMM is an embedding model; pass --runner pooling")
    if (pooling := model.pooler_config.seq_pooling_type) != "LAST":
        raise InputError(
            f"WeMM's vector is its last token's, but the pooling is {pooling}; pass "
            """--pooler-config '{"pooling_type": "LAST"}'"""
        )
    if model.pooler_config.enable_chunked_processing:
        raise InputError(
            "chunks of a WeMM input have no <embedding>; drop enable_chunked_processing"
        )
    if model.skip_tokenizer_init:
        raise InputError("WeMM's input format needs the tokenizer; drop --skip-tokenizer-init")
    if model.tokenizer_mode not in ("auto", "hf", "slow", MODE):
        raise InputError("WeMM's input format needs its own tokenizer; drop --tokenizer-mode")
    model.tokenizer_mode = MODE
    if not model.is_matryoshka:
        model.hf_config.matryoshka_dimensions = dimensions(model.get_hidden_size())
    # The first name picks the class. vLLM looks for the backbone's to turn on its CUDA graphs.
    for holder in (model.hf_config, model.model_arch_config):
        if BACKBONE not in holder.architectures:
            holder.architectures = [*holder.architectures, BACKBONE]


def create_io_processor(
    original: Callable[..., None],
    processor: Any,
    vllm_config: "VllmConfig",
    *args: Any,
    **kwargs: Any,
) -> None:
    if _applies(vllm_config.model_config):
        from vllm_ext_ascend.models.wemm.batches import track_inputs

        track_inputs(processor)
    original(processor, vllm_config, *args, **kwargs)
