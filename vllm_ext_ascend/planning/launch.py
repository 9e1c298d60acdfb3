"""Those of vLLM's options that decide what each device holds."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from vllm_ext_ascend.settings import Settings

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class Launch:
    """The fields have vLLM's names and defaults, and `asked` is this plugin's settings."""

    dtype: torch.dtype
    asked: Settings = field(default_factory=Settings)
    quantization: str | None = None
    tensor_parallel_size: int = 1
    pipeline_parallel_size: int = 1
    data_parallel_size: int = 1
    decode_context_parallel_size: int = 1
    enable_expert_parallel: bool = False
    mm_encoder_tp_mode: str = "weights"
    language_model_only: bool = False
    speculative_config: Mapping[str, Any] = field(default_factory=dict)
    engram_config: Mapping[str, Any] = field(default_factory=dict)
    max_model_len: int | None = None
    max_num_batched_tokens: int = 8192
    max_num_seqs: int = 256
    gpu_memory_utilization: float = 0.92
    kv_cache_memory_bytes: int | None = None
    kv_cache_dtype: str = "auto"
    mamba_ssm_cache_dtype: str = "auto"

    @property
    def devices(self) -> int:
        return self.tensor_parallel_size * self.pipeline_parallel_size * self.data_parallel_size

    @property
    def expert_ranks(self) -> int:
        """Data-parallel ranks share the experts too."""
        return self.tensor_parallel_size * self.data_parallel_size

    @property
    def uses_dspark(self) -> bool:
        return self.speculative_config.get("method") == "dspark"

    @property
    def uses_mtp(self) -> bool:
        return str(self.speculative_config.get("method")).endswith("mtp")

    @property
    def draft_tokens(self) -> int:
        return int(self.speculative_config.get("num_speculative_tokens") or 0)
