"""The architecture name `WeMMEmbedding`, for vLLM."""

from vllm.model_executor.models.adapters import as_embedding_model
from vllm.model_executor.models.qwen3_5 import Qwen3_5ForConditionalGeneration


class WeMMEmbedding(as_embedding_model(Qwen3_5ForConditionalGeneration)):  # type: ignore[misc]
    """Qwen3.5 with vLLM's last-token pooler and no output layer."""
