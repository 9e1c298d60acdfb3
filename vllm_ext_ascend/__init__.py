"""A vLLM plugin: compact heads and FP8/int4 layers. Importing it loads neither torch nor vLLM."""

__version__ = "0.1.0"


def register() -> None:
    """Add the plugin to vLLM. Every vLLM process calls this, possibly more than once."""
    from vllm_ext_ascend import hooks

    hooks.install()
