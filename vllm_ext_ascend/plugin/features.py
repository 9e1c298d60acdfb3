"""Each feature, and the hooks by which it enters vLLM. Every vLLM process reads this.

Each wrapper leaves a right answer as it is, unless a setting or a checkpoint asks for more. Hooks
on one target run in the order in which they are listed.
"""

import functools
import importlib
from collections.abc import Callable
from typing import Any

from vllm_ext_ascend.constants import LOADER, METHOD
from vllm_ext_ascend.models import CLASSES, wemm
from vllm_ext_ascend.plugin import drafting, int8_cache, repairs, uses, v0_30, versions
from vllm_ext_ascend.plugin.binding import After, Binding, Feature, Hook, Registration, private

_CONFIG = "vllm.config.vllm:VllmConfig.try_verify_and_update_config"
_LOADERS = "vllm.model_executor.model_loader"
_CREATE_MODEL = f"{_LOADERS}.base_loader:BaseModelLoader.create_model"
_MODELS = "vllm.model_executor.models"
_WORKERS = ("vllm.v1.worker.gpu_worker:Worker", "vllm_ascend.worker.worker:NPUWorker")
_VENDORS_DETECTION = "vllm_ascend.quantization.utils:maybe_auto_detect_quantization"
_VENDORS_MLA = "vllm_ascend.attention.mla_v1:AscendMLAImpl"
_EXPERTS = "vllm.model_executor.layers.fused_moe.routed_experts:RoutedExperts"
_DEEPSEEK = f"{_MODELS}.deepseek_v2"
_SERVING = "vllm.entrypoints.serve.engine.serving:BaseServing"
_TABLE = "vllm.model_executor.layers.vocab_parallel_embedding:VocabParallelEmbedding"
_PROCESSOR = "vllm.model_executor.layers.logits_processor:LogitsProcessor"
_POOLING = "vllm.entrypoints.pooling.base.io_processor:PoolingIOProcessor"
_V2_RUNNER = "vllm.v1.worker.gpu.model_runner:GPUModelRunner"
_SCHEMES = "vllm_ascend.quantization.methods"
_W4A8 = f"{_SCHEMES}.w4a8.w4a8:AscendW4A8DynamicFusedMoEMethod"
_SIDE_FILES = "With no index, it loads every safetensors file, even a head file."


def _model_class(architecture: str, *needs: str) -> Registration:
    """If the class that ours extends has moved, vLLM keeps its own."""
    path = f"vllm_ext_ascend.models.{CLASSES[architecture]}"
    return Registration(
        f"{_MODELS}.registry:ModelRegistry",
        lambda registry: registry.register_model(architecture, path),
        needs,
    )


def _subclass(architecture: str, module: str, *replaced: str) -> list[Binding]:
    """Ours runs the constructor of a class in vLLM's `module`, with some of its names replaced."""
    user, home = f"models.{CLASSES[architecture].partition(':')[0]}", f"{_MODELS}.{module}"
    return [_model_class(architecture, home), *private(user, home, *replaced)]


def _has_our_drafter(config: Any) -> object:
    return uses.architecture(config, *CLASSES) and uses.mtp(config)


# Either of the first two stops a feature that cannot work, even if the other has not bound.
_GATES = [
    Hook(
        "vllm.config.vllm:VllmConfig.__post_init__",
        "plugin.features:check_config",
        "Refuses a feature in the front end, before any worker starts.",
    ),
    After(
        "vllm.v1.worker.worker_base:WorkerBase.__init__",
        "plugin.features:check_worker",
        "Some hooks bind only in a worker.",
    ),
]
_SETTINGS = [
    *_GATES,
    Hook(
        _CONFIG,
        "plugin.lifecycle:read_settings",
        "The one step that every front end takes with a whole config, before any worker starts.",
    ),
    *private("models.loaders", _LOADERS, "_LOAD_FORMAT_TO_MODEL_LOADER"),
]
_LAYERS = [
    *_SETTINGS,
    Hook(
        _CREATE_MODEL,
        "plugin.lifecycle:create_model",
        "Swaps leaves of any model class, between its construction and its weights.",
    ),
]
_HEAD_REQUESTS = [
    Hook(
        "vllm.sampling_params:SamplingParams.verify",
        "head.requests:verify",
        "Refuses a request for tokens that a head lacks.",
    ),
    Hook(
        f"{_SERVING}._log_inputs",
        "head.requests:before_reply",
        "The last step at which a streamed chat on a compact head can still get a 400.",
    ),
    *(
        After(
            f"{worker}.load_model",
            "head.beside:after_loading",
            "No extension point sees both a request and its hidden state.",
        )
        for worker in _WORKERS
    ),
    *private("head.beside", _V2_RUNNER, "execute_model", "sample"),
    *v0_30.HEADS,
]

COMPRESSED_WEIGHTS = Feature(
    "Compressed weights",
    [
        *_LAYERS,
        Registration(
            "vllm.model_executor.layers.quantization:register_quantization_config",
            lambda _: importlib.import_module("vllm_ext_ascend.layers.config"),
        ),
        Hook(
            "vllm.config.model:ModelConfig._verify_quantization",
            "layers.claim:claim",
            "Takes the checkpoints that vllm-ascend cannot load. vLLM's own way to claim one, "
            "override_quantization_method, is never asked about a dense checkpoint.",
        ),
        Hook(
            _VENDORS_DETECTION,
            "plugin.vendor_config:detect_quantization",
            "It takes our claim for the user's flag, and advises a flag under which loading fails.",
        ),
        Hook(
            _VENDORS_DETECTION,
            "plugin.vendor_config:fit_options",
            "The one call that follows the reading of a checkpoint's headers, and comes before "
            "vllm-ascend reads its own options.",
        ),
        Hook(
            f"{_LOADERS}.base_loader:BaseModelLoader.load_model",
            "layers.massive:after_loading",
            "No layer's own step sees the other layers of its MLP, or other ranks.",
        ),
        Hook(
            f"{_LOADERS}.reload.layerwise:finalize_layerwise_processing",
            "layers.massive:after_reloading",
            "The last step of every kind of reload.",
        ),
        Hook(
            "vllm_ascend.lora.fused_moe:AscendFusedMoEWithLoRA.__init__",
            "layers.experts.ascend:adapt_experts",
            "An adapter on experts would read rotated tokens as plain ones.",
        ),
        *(
            Hook(
                f"{worker}.reload_weights",
                "layers.reload:reload_weights",
                "vLLM would decode another checkpoint by the running one's quantization_config.",
            )
            for worker in _WORKERS
        ),
        *private("layers.audit", f"{_MODELS}.llama:LlamaForCausalLM", "load_weights"),
        *private("layers.experts.weights", _EXPERTS, "_map_global_expert_id_to_local_expert_id"),
        *private(
            "layers.experts.ascend", "vllm.lora.layers.fused_moe:FusedMoEWithLoRA", "set_lora"
        ),
        *private(
            "layers.experts.vendor_int8", f"{_SCHEMES}.base:AscendMoEScheme", "_quant_hidden_states"
        ),
        *private("layers.experts.vendor_int8", _W4A8, "_get_mlp_weights", "_get_mlp_scale_bias"),
        *private("layers.experts.humming", _EXPERTS, "_expert_routing_tables"),
        *private("layers.load_tracer", f"{_MODELS}.utils:WeightsMapper", "apply"),
        *private("layers.methods", "vllm_ascend", "_310p"),
        *private("kernels.cuda.vllm_kernel", "vllm", "_custom_ops"),
    ],
    lambda c: (
        uses.setting(c, "weights", "activations", "draft_weights")
        or {LOADER, METHOD} & uses.quantizations(c)
    ),
)
LAYERWISE_RELOAD = Feature(
    "Reloading layer by layer",
    [
        Hook(
            f"{_LOADERS}.reload.direct:direct_reload_refusal",
            "plugin.features:refuse_direct_reload",
            "A direct reload writes stored tensors in place, but these layers hold them otherwise.",
            when=lambda: not versions.before("0.35"),
        )
    ],
    lambda c: COMPRESSED_WEIGHTS.used(c) or uses.compact_head(c) or _has_our_drafter(c),
    optional=True,  # vLLM then refuses the reload.
)
DECISIONS = Feature(
    "Decisions",
    [
        *v0_30.DECISIONS,
        *(
            Hook(
                f"vllm.v1.engine.{engine}.collective_rpc",
                f"decisions.reloads:{wrapper}",
                "A reload ends the priors that are kept, and the check of each fitted head.",
            )
            for engine, wrapper in (
                ("llm_engine:LLMEngine", "note_call"),
                ("async_llm:AsyncLLM", "note_async_call"),
            )
        ),
        *private("decisions.reloads", "vllm.config.parallel:ParallelConfig", "_api_process_count"),
        *private("decisions.serving", _SERVING, "_check_model", "_maybe_get_adapters"),
    ],
)
FEATURES = [
    Feature("The check of the plugin's features", _GATES, lambda _: True, optional=True),
    COMPRESSED_WEIGHTS,
    Feature(
        "Compressed latent attention on Ascend",
        private("layers.model", _VENDORS_MLA, "enable_mlapo", "_fused_preprocess_type"),
        lambda c: uses.device("npu") and uses.latent_attention(c) and COMPRESSED_WEIGHTS.used(c),
    ),
    Feature("An int8 cache", _SETTINGS, lambda c: uses.setting(c, "cache")),
    int8_cache.ON_ASCEND,
    Feature(
        "Qwen4Exp's FP8 table on Ascend",
        [
            Hook(
                "vllm.models.qwen4_exp.common.ngram_embedding:"
                "Qwen4ExpPLEEmbeddingMethod.from_quant_config",
                "layers.ngram_table:choose_method",
                "The table does not ask the quantization config for its method.",
                when=lambda: not versions.before("0.35"),
            )
        ],
        lambda c: uses.device("npu") and uses.ngram_table(c) and COMPRESSED_WEIGHTS.used(c),
    ),
    LAYERWISE_RELOAD,
    DECISIONS,
    Feature(
        "Sharing a decision's last block",
        [
            Hook(f"vllm.v1.core.kv_cache_manager:KVCacheManager.{name}", wrapper, reason)
            for name, wrapper, reason in (
                ("free", "decisions.tails:keep", "The cache drops a prompt's unfilled block."),
                ("get_computed_blocks", "decisions.tails:resume", "Each option would compute it."),
                (
                    "take_kv_cache_block_copies",
                    "decisions.tails:note_copying",
                    "Not every scheduler copies blocks.",
                ),
            )
        ]
        + private("decisions.tails", "vllm.v1.core.block_pool:BlockPool", "_insert_block_hash"),
        lambda _: uses.decision_routes(),
        optional=True,
    ),
    Feature(
        "Keeping decisions out of vLLM's metrics of requests",
        [
            Hook(
                f"vllm.v1.engine.output_processor:OutputProcessor._update_stats_from_{event}",
                f"decisions.metrics:after_{event}",
                "Each option of a decision would count as a user's request.",
            )
            for event in ("output", "finished")
        ],
        lambda _: uses.decision_routes(),
        optional=True,
    ),
    Feature(
        "A compact head",
        [
            *_LAYERS,
            *_HEAD_REQUESTS,
            *private("head.install", f"{_MODELS}.llama:LlamaForCausalLM", "load_weights"),
            *private("head.install", _TABLE, "weight_loader"),
        ],
        uses.compact_head,
    ),
    Feature(
        "Fitted heads",
        [*_SETTINGS, *_HEAD_REQUESTS],
        lambda c: uses.setting(c, "heads", "allow_fitting"),
    ),
    Feature(
        "A draft head",
        [
            *_SETTINGS,
            *v0_30.DRAFT_HEAD,
            After(
                "vllm.v1.worker.gpu.spec_decode.speculator:DraftModelSpeculator.load_model",
                "draft.install:after_loading",
                "A drafter's head is settled only once the proposer has shared the target's.",
            ),
            *private("draft.install", _PROCESSOR, "_apply_head"),
        ],
        lambda c: uses.setting(c, "draft_head", "draft_vocab"),
    ),
    Feature("An automatic draft length", [*_SETTINGS, *drafting.HOOKS], drafting.used),
    Feature(
        "Skipping a head file among the weights",
        [
            Hook(
                f"{_LOADERS}.default_loader:DefaultModelLoader._prepare_weights",
                "files.side_files:prepare_weights",
                _SIDE_FILES,
            ),
            Hook(
                f"{_LOADERS}.runai_streamer_loader:RunaiModelStreamerLoader._prepare_weights",
                "files.side_files:prepare_streamed_weights",
                _SIDE_FILES,
            ),
        ],
        lambda c: uses.compact_head(c) or uses.setting(c, "heads", "draft_vocab"),
        optional=True,  # vLLM then stops at the file's tensors.
    ),
    Feature(
        "The plugin's Qwen3-Next",
        [
            *_subclass(
                "Qwen3NextForCausalLM", "qwen3_next", "Qwen3NextModel", "Qwen3NextDecoderLayer"
            ),
            *_subclass(
                "Qwen3NextMTP",
                "qwen3_next_mtp",
                *("Qwen3NextMultiTokenPredictor", "Qwen3NextDecoderLayer"),
            ),
        ],
        lambda c: uses.architecture(c, "Qwen3NextForCausalLM"),
        optional=True,
    ),
    Feature(
        "Qwen3-Next on Ascend",
        [
            After(
                f"{_WORKERS[1]}.reload_weights",
                "models.qwen3_next.norm:fold_after_reload",
                "A reload may write to a norm's weight directly, and leave its folded copy behind.",
            )
        ],
        lambda c: uses.architecture(c, "Qwen3NextForCausalLM") and uses.device("npu"),
    ),
    Feature("The MTP layers of Qwen3-Next and LongCat-Flash", _LAYERS, _has_our_drafter),
    Feature(
        "LongCat-Flash",
        [
            *_SETTINGS,
            *v0_30.LONGCAT,
            *_subclass(
                "LongcatFlashForCausalLM",
                "longcat_flash",
                *("FlashModel", "FlashDecoderLayer", "LongcatMoe"),
            ),
            *_subclass(
                "LongCatFlashMTPModel",
                "longcat_flash_mtp",
                *("LongCatMultiTokenPredictorLayer", "ReplicatedLinear"),
                *("VocabParallelEmbedding", "ParallelLMHead"),
            ),
            *private("models.longcat.moe", f"{_MODELS}.longcat_flash", "FusedMoEFactory"),
            *private("models.longcat.model", _DEEPSEEK, "extract_layer_index"),
            *private(
                "models.longcat.mtp", _DEEPSEEK, "MultiHeadLatentAttentionWrapper", "DeepseekV2MLP"
            ),
        ],
        lambda c: uses.architecture(c, "LongcatFlashForCausalLM"),
    ),
    Feature(
        "WeMM",
        [
            *_GATES,
            _model_class(wemm.ARCHITECTURE, versions.qwen3_5_module()),
            Registration(
                f"{_MODELS}.config:MODELS_CONFIG_MAP",
                lambda steps: steps.update({wemm.ARCHITECTURE: steps[wemm.BACKBONE]}),
            ),
            Registration(
                "vllm.tokenizers.registry:TokenizerRegistry",
                lambda registry: registry.register(wemm.MODE, *registry.tokenizers["hf"]),
            ),
            Registration(
                "vllm.renderers.registry:RENDERER_REGISTRY",
                lambda registry: registry.register(
                    wemm.MODE, "vllm_ext_ascend.models.wemm.renderer", "WeMMRenderer"
                ),
            ),
            After(
                _CONFIG,
                "models.wemm.startup:check_config",
                "Refuses options under which WeMM would give other vectors.",
            ),
            Hook(
                f"{_POOLING}.__init__",
                "models.wemm.startup:create_io_processor",
                "A renderer sees neither a request's instruction nor an input's place in a batch.",
            ),
            *private(
                "models.wemm.batches",
                _POOLING,
                *("get_request_factory_online", "get_request_factory_offline", "render"),
            ),
            *private("models.wemm.renderer", "vllm.renderers.base:BaseRenderer", "_executor"),
        ],
        lambda c: wemm.is_wemm(vars(c.model_config.hf_config)),
    ),
    Feature(
        "The choice of a gated delta net's dtype",
        [
            Hook(
                "vllm.config.model:_get_and_verify_dtype",
                "models.delta_net:choose_dtype",
                "Ascend's kernels for it take BF16 alone. Only this sees an `auto` dtype.",
            ),
            After(_CONFIG, "models.delta_net:check_state", "Nor do they take a state in float16."),
        ],
        lambda c: uses.delta_net(c) and uses.device("npu"),
        optional=True,  # vllm-ascend then stops at a dtype that it cannot take.
    ),
    Feature(
        "A faster convolution for a quantized model's gated delta net",
        [
            Hook(
                "vllm.model_executor.layers.mamba.ops.cpu.causal_conv1d:causal_conv1d_fn_cpu",
                "layers.cpu:convolve",
                "On a CPU with no BF16 instructions, torch convolves BF16 one channel at a time.",
            )
        ],
        lambda c: uses.delta_net(c) and uses.device("cpu") and COMPRESSED_WEIGHTS.used(c),
        optional=True,
    ),
    *repairs.FEATURES,
    *v0_30.FEATURES,
    # A stat logger, vLLM's public way, would undo --disable-log-stats.
    Feature(
        "The plugin's metrics",
        [
            After(
                "vllm.v1.worker.worker_base:WorkerBase.__init__",
                "plugin.metrics:after_worker_init",
                "Workers choose the kernels, and a server can ask only through a named method.",
            ),
            Hook(
                "vllm.v1.engine.async_llm:AsyncLLM.get_supported_tasks",
                "plugin.metrics:publish",
                "The one call that every server makes once its workers are ready.",
            ),
        ],
        lambda _: True,
        optional=True,
    ),
]


@functools.cache
def install() -> None:
    versions.warn_if_untested()
    for binding in dict.fromkeys(b for feature in FEATURES for b in feature.bindings):
        binding.install()
    if versions.vllm_line() not in versions.TESTED:
        FEATURES[0].require()  # Nothing else would tell of it if both gates were gone.


def check_config(original: Callable[[Any], None], config: Any) -> None:
    _require_used(config)
    original(config)


def check_worker(worker: Any) -> None:
    _require_used(worker.vllm_config)


def refuse_direct_reload(original: Callable[[Any], str | None], config: Any) -> str | None:
    ours = config.model_config is not None and LAYERWISE_RELOAD.used(config)
    return original(config) or ("the layers of vllm-ext-ascend" if ours else None)


def _require_used(config: Any) -> None:
    for feature in FEATURES:
        if config.model_config is not None and feature.used(config):
            feature.require()
