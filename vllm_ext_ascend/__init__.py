"""A vLLM plugin: compact heads, FP8/int4 layers and MTP. Importing it loads no torch or vLLM."""

from typing import Any

__version__ = "0.1.0"


def register() -> None:
    """Add the plugin to vLLM. Every vLLM process calls this, possibly more than once."""
    from vllm_ext_ascend import compat, unsupported

    if compat.vllm_line() not in compat.SUPPORTED:
        unsupported.install()
        return
    from vllm_ext_ascend import hooks
    from vllm_ext_ascend.decisions import sampler
    from vllm_ext_ascend.models.wemm import hooks as wemm_hooks

    hooks.install()
    wemm_hooks.install()
    sampler.install()


def __getattr__(name: str) -> Any:
    if name == "WeMMEmbedding":
        from vllm_ext_ascend.models.wemm.standalone import WeMMEmbedding

        return WeMMEmbedding
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
