"""The hooks of the int8 cache on Ascend."""

from vllm_ext_ascend.plugin import uses
from vllm_ext_ascend.plugin.binding import Feature, Hook, private

_ATTENTION = "vllm_ascend.attention.attention_v1"
_C8 = f"{_ATTENTION}:AscendC8AttentionBackendImpl"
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
        *(
            Hook(f"vllm_ascend.worker.worker:NPUWorker.{name}", f"cache.lifecycle:{ours}", _PASS)
            for name, ours in {
                "load_model": "after_loading",
                "compile_or_warm_up_model": "after_warming_up",
                "reload_weights": "after_reloading",
                "finish_weight_update": "after_reloading",
                "execute_model": "before_step",
                "execute_dummy_batch": "before_step",
            }.items()
        ),
        *private("cache.lifecycle", "vllm.v1.worker.gpu.warmup", "_warmup_block_counter"),
        *private("cache.attention", "vllm_ascend.ascend_forward_context", "_EXTRA_CTX"),
        *private("cache.attention", _C8, "_forward_c8_decode", "_nz_5d_view"),
        *private("cache.attention", _C8, "_c8_k_aq_scale_nz_bnsd", "_c8_v_aq_scale_nz_bnsd"),
    ],
    lambda c: uses.setting(c, "cache") and uses.device("npu"),
)
