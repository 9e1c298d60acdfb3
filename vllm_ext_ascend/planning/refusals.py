"""Options under which start-up would stop, as far as a config shows it."""

import os
from collections.abc import Mapping
from typing import Any

from vllm_ext_ascend.errors import InputError
from vllm_ext_ascend.planning.chips import ASCEND
from vllm_ext_ascend.planning.holding import WHOLE_TOWER
from vllm_ext_ascend.planning.launch import Launch
from vllm_ext_ascend.planning.loader import Loader
from vllm_ext_ascend.planning.stored import Stored
from vllm_ext_ascend.weights.layouts import LAYOUTS

_RECURRENT_HEADS = ("linear_num_key_heads", "linear_num_value_heads", "mamba_n_heads")
_LENGTHS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length")
# What vLLM assumes of a model whose config gives none.
_USUAL_LENGTH = 2048
_OF_THE_VENDOR = ("ascend", "compressed-tensors", "fp8", "deepseek_v4_fp8", "mxfp8")


def check_parallel_sizes(stored: Stored, launch: Launch) -> None:
    ranks, stages = launch.tensor_parallel_size, launch.pipeline_parallel_size
    tower = {} if launch.language_model_only else stored.config.get("vision_config") or {}
    counts = {
        "attention heads": stored.heads,
        **{f"heads of its recurrent layers ({key})": stored.value(key) for key in _RECURRENT_HEADS},
        "heads of its recurrent layers": stored.value("mamba_num_heads", "num_heads"),
        "groups of its attention's output (o_groups)": stored.value("o_groups"),
    }
    kv_heads = 0 if stored.value("kv_lora_rank") else stored.kv_heads
    if kv_heads and ranks % kv_heads:  # More ranks than those repeat them.
        counts["KV heads"] = kv_heads
    for what, count in counts.items():
        if isinstance(count, int) and count % ranks:
            raise InputError(f"--tensor-parallel-size {ranks} does not divide the {count} {what}")
    if launch.mm_encoder_tp_mode != "data" and (tower.get("num_heads") or 0) % ranks:
        raise InputError(
            f"--tensor-parallel-size {ranks} does not divide the {tower['num_heads']} heads of the "
            f"vision tower; pass {WHOLE_TOWER}"
        )
    if 0 < stored.layers < stages:
        raise InputError(
            f"--pipeline-parallel-size {stages} is more than the {stored.layers} layers; lower it"
        )
    if ranks % launch.decode_context_parallel_size:
        raise InputError("--decode-context-parallel-size must divide --tensor-parallel-size")
    if launch.enable_expert_parallel and not stored.experts:
        raise InputError("--enable-expert-parallel needs a model with routed experts; drop it")


def check_loader(stored: Stored, launch: Launch, loader: Loader, chip: str) -> None:
    if loader.is_plugin:
        return
    method, flag = stored.method, loader.quantization
    meant = next((name for name, each in LAYOUTS.items() if flag in each.stock_names), None)
    if meant and meant != method and (method or meant not in ("fp8", "mxfp4", "mxfp8")):
        raise InputError(
            f"--quantization {flag} does not match the checkpoint, which is {method or 'dense'}; "
            "drop it"
        )
    if chip in ASCEND and method not in (None, *LAYOUTS, *_OF_THE_VENDOR):
        raise InputError(
            f"neither vllm-ascend nor this plugin loads the quantization {method}; use a dense "
            f"checkpoint, or one of {', '.join(LAYOUTS)}"
        )
    if chip in ASCEND and chip != "950" and method == "fp8":
        raise InputError(f"vllm-ascend loads this model's FP8 only on a 950, not on the {chip}")


def check_compact_head(generates: bool, drafts: bool, adapted: bool) -> None:
    if not generates:
        raise InputError(
            "a compact head needs a generative model; drop it or pass --runner generate"
        )
    if drafts:
        raise InputError(
            "a compact head cannot verify the drafts of speculative decoding; "
            "drop it or --speculative-config"
        )
    if adapted:
        raise InputError(
            "LoRA cannot adapt a compact head; list the layers to adapt, without lm_head, "
            "in --lora-target-modules"
        )


def check_dtype(stored: Stored, launch: Launch, chip: str) -> None:
    bf16 = "bfloat16" in str(launch.dtype)
    if chip == "310P" and bf16:
        raise InputError("the 310P has no BF16; pass --dtype float16")
    if needs_bf16(stored, chip) and not bf16:
        raise InputError(
            f"the model has a gated delta net, which the {chip} runs only in BF16; pass "
            "--dtype bfloat16"
        )
    if needs_bf16(stored, chip) and launch.mamba_ssm_cache_dtype == "float16":
        raise InputError(
            f"the {chip} cannot hold the state of a gated delta net in float16; pass "
            "--mamba-ssm-cache-dtype float32"
        )


def needs_bf16(stored: Stored, chip: str) -> bool:
    """Ascend's kernels for Qwen's gated delta net take nothing else, but for the 310P's."""
    return chip in ASCEND and chip != "310P" and has_qwens_delta_net(stored.text)


def has_qwens_delta_net(text: Mapping[str, Any]) -> bool:
    # OLMo's layer has the same keys, but vllm-ascend leaves it on vLLM's Triton kernels.
    qwens = text.get("linear_num_value_heads") and text.get("model_type") != "olmo_hybrid"
    return bool(qwens) and "linear_attention" in (text.get("layer_types") or ())


def longest_context(stored: Stored) -> int:
    stated = min(filter(None, map(stored.text.get, _LENGTHS)), default=_USUAL_LENGTH)
    rope = stored.value("rope_scaling", "rope_parameters") or {}
    kind = rope.get("rope_type") or rope.get("type")
    if kind in ("linear", "dynamic", "yarn") and "gemma3" not in stored.model_type:
        original = rope.get("original_max_position_embeddings") if kind == "yarn" else None
        return int((original or stated) * (rope.get("factor") or 1))
    return int(stated)


def check_length(stored: Stored, launch: Launch) -> None:
    longest = max(longest_context(stored), stored.value("model_max_length", *_LENGTHS) or 0)
    allowed = os.environ.get("VLLM_ALLOW_LONG_MAX_MODEL_LEN", "").strip().lower() in ("1", "true")
    if stored.value(*_LENGTHS) and (launch.max_model_len or 0) > longest and not allowed:
        raise InputError(
            f"--max-model-len {launch.max_model_len} is above the model's {longest}; lower it"
        )
