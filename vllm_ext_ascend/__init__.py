"""A vLLM plugin: quantized weights, decisions and MTP. Importing it loads no torch or vLLM."""

from importlib import import_module
from typing import Any

from vllm_ext_ascend.patching import after_import

__version__ = "0.2.0"
_HOMES = {
    "Decider": "decisions.decider",
    "WeMMEmbedding": "models.wemm.standalone",
    "WeMMModule": "models.wemm.sentence",
}


def register() -> None:
    """Add the plugin to vLLM. Every vLLM process calls this, possibly more than once."""
    from vllm_ext_ascend.plugin import versions

    module = "too_old" if versions.before(versions.FLOOR) else "features"
    import_module(f"{__name__}.plugin.{module}").install()


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


after_import(
    "transformers.quantizers.auto",
    lambda _: import_module(f"{__name__}.transformers.quantizer"),
)
