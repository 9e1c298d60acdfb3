"""The architecture name `WeMMEmbedding`, for vLLM."""

from vllm.model_executor.models.adapters import as_embedding_model

from vllm_ext_ascend.plugin.versions import qwen3_5_class


class WeMMEmbedding(as_embedding_model(qwen3_5_class())):  # type: ignore[misc]
    """Qwen3.5 with vLLM's last-token pooler and no output layer."""
