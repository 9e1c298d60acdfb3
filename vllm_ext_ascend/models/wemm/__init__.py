"""WeMM-Embedding: a Qwen3.5 whose last token's hidden state is the vector."""

from collections.abc import Mapping
from typing import Any

ARCHITECTURE = "WeMMEmbedding"
BACKBONE = "Qwen3_5ForConditionalGeneration"
# The tokenizer mode under which vLLM finds WeMM's renderer.
MODE = "wemm"
TEMPLATE_FILE = "embedding_chat_template.jinja"


def is_wemm(config: Mapping[str, Any]) -> bool:
    """Tell WeMM from the stock Qwen3.5 that it shares its model type with."""
    classes = [*(config.get("architectures") or ()), *(config.get("auto_map") or {}).values()]
    return any(str(name).rpartition(".")[2] == ARCHITECTURE for name in classes)


def dimensions(width: int) -> list[int]:
    """Return the lengths that WeMM was trained to have its vectors cut to."""
    return [*(length for length in (64, 128, 256, 512, 1024) if length < width), width]
