"""The hooks of the int8 cache on Ascend."""

from vllm_ext_ascend.plugin import uses
from vllm_ext_ascend.plugin.binding import After, Feature, Hook, private

_ATTENTION = "vllm_ascend.attention.attention_v1"
_C8 = f"{_ATTENTION}:AscendC8AttentionBackendImpl"
_WORKER = "vllm_ascend.worker.worker:NPUWorker"
_PASS = "A pass needs the cache and every rank, and must come before any request."

ON_ASCEND = Feature(
    "An int8 cache on Ascend",
    [
        Hook(
            f"{_ATTENTION}:AscendAttentionBackend.get_impl_cls",
            "cache.lifecycle:attention_class",
            "The vendor gives a layer C8 only through a ModelSlim checkpoint.",
        ),
        Hook(
            "vllm_ascend.compilation.updatable_graph:GraphUpdateTask.bind",
            "cache.batches:bind",
            "C8 takes one query a row, but a request with drafts has several.",
        ),
        Hook(
            "vllm.v1.engine.core:EngineCore.collective_rpc",
            "cache.lifecycle:note_call",
            "vLLM keeps its cache through a reload, but the scales change.",
        ),
        After(f"{_WORKER}.load_model", "cache.lifecycle:prepare", "Graphs will hold its tensors."),
        After(f"{_WORKER}.compile_or_warm_up_model", "cache.lifecycle:take_scales", _PASS),
        After(f"{_WORKER}.reload_weights", "cache.lifecycle:outdate", _PASS),
        After(f"{_WORKER}.finish_weight_update", "cache.lifecycle:outdate", _PASS),
        Hook(f"{_WORKER}.execute_model", "cache.lifecycle:before_step", _PASS),
        Hook(f"{_WORKER}.execute_dummy_batch", "cache.lifecycle:before_step", _PASS),
        *private("cache.lifecycle", "vllm.v1.worker.gpu.warmup", "_warmup_block_counter"),
        *private("cache.attention", "vllm_ascend.ascend_forward_context", "_EXTRA_CTX"),
        *private("cache.attention", _C8, "_forward_c8_decode", "_nz_5d_view"),
        *private("cache.attention", _C8, "_c8_k_aq_scale_nz_bnsd", "_c8_v_aq_scale_nz_bnsd"),
    ],
    lambda c: uses.setting(c, "cache") and uses.device("npu"),
)
