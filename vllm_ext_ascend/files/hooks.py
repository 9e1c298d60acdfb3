"""Keep vLLM's loaders from taking the plugin's own files for a model's weights."""

from vllm_ext_ascend.patching import Hook

_LOADERS = "vllm.model_executor.model_loader"
_REASON = "Without an index, it loads every safetensors file, even a head file or draft vocabulary."

HOOKS = [
    Hook(
        f"{_LOADERS}.default_loader:DefaultModelLoader._prepare_weights",
        "files.side_files:prepare_weights",
        _REASON,
    ),
    Hook(
        f"{_LOADERS}.runai_streamer_loader:RunaiModelStreamerLoader._prepare_weights",
        "files.side_files:prepare_streamed_weights",
        _REASON,
    ),
]
