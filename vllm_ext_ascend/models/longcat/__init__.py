"""LongCat-Flash and its MTP drafter."""

from collections.abc import Mapping
from typing import Any

from vllm_ext_ascend.errors import InputError


def check_parallel_modes(
    parallel: Mapping[str, Any], extra: Mapping[str, Any], mtp: bool, device: str
) -> None:
    """Refuse what is not known to be right off CUDA. `extra` is vLLM's `additional_config`."""
    balancer = extra.get("eplb_config") or {}
    refused = {
        "--data-parallel-size": parallel["data_parallel_size"] > 1,
        "--prefill-context-parallel-size": parallel.get("prefill_context_parallel_size", 1) > 1,
        "--decode-context-parallel-size": parallel["decode_context_parallel_size"] > 1,
        "--pipeline-parallel-size and MTP": parallel["pipeline_parallel_size"] > 1 and mtp,
        "--enable-eplb": parallel.get("enable_eplb"),
        "eplb_config": balancer.get("dynamic_eplb") or balancer.get("expert_map_path"),
        "enable_kvpp": extra.get("enable_kvpp"),
        "enable_fused_mc2": extra.get("enable_fused_mc2"),
        # vLLM's CPU kernel for experts ignores which of them a rank holds.
        "--enable-expert-parallel": parallel["enable_expert_parallel"] and device == "cpu",
    }
    if option := next(filter(refused.get, refused), None):
        raise InputError(
            f"LongCat-Flash is not known to be right with {option} on {device}; drop it and use "
            "--tensor-parallel-size"
        )
