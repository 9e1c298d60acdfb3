"""Which `--load-format`s the plugin's features can work with."""

from vllm.config import LoadConfig, VllmConfig

from vllm_ext_ascend.errors import InputError


def builds_through_hook(config: LoadConfig) -> bool:
    """Whether this loader builds a model by `create_model`, fills it, and only then finishes it.

    Those that copy another process's tensors (netloader, rfork, ipc_cache) or a serialized model
    (tensorizer) have a `load_model` of their own, and do not.
    """
    from vllm.model_executor.model_loader import BaseModelLoader

    loader = _loader(config)
    steps = ("load_model", "create_model")
    return all(getattr(loader, step) is getattr(BaseModelLoader, step) for step in steps)


def reads_checkpoint(config: LoadConfig) -> bool:
    """Whether it also loads by the checkpoint's names, so that a model may have other leaves."""
    from vllm.model_executor.model_loader import ShardedStateLoader

    return builds_through_hook(config) and not issubclass(_loader(config), ShardedStateLoader)


def of_drafter(config: VllmConfig) -> LoadConfig:
    return getattr(config.speculative_config, "draft_load_config", None) or config.load_config


def require_checkpoint(config: LoadConfig, feature: str) -> None:
    if not reads_checkpoint(config):
        raise InputError(
            f"{feature} cannot work with --load-format {config.load_format}, which restores a "
            "model that is already built; drop one of them"
        )


def _loader(config: LoadConfig) -> type:
    from vllm.model_executor import model_loader

    # vLLM refuses an unknown format itself, unless a worker's plugin registers it.
    return model_loader._LOAD_FORMAT_TO_MODEL_LOADER.get(
        config.load_format, model_loader.DefaultModelLoader
    )
