"""Where the plugin enters vLLM. Every vLLM process reads this, so it imports nothing heavy.

Each wrapper leaves a right answer as it is, unless a setting or a checkpoint asks for more.
"""

import functools
import importlib
from types import ModuleType

from vllm_ext_ascend.models import CLASSES
from vllm_ext_ascend.models.wemm import ARCHITECTURE as WEMM
from vllm_ext_ascend.patching import Hook, after_import
from vllm_ext_ascend.plugin import versions

_LOADERS = "vllm.model_executor.model_loader"
_SIDE_FILES = "With no index, it loads every safetensors file, even a head file."
_PROPOSERS = (
    "vllm.v1.spec_decode.llm_base_proposer:SpecDecodeBaseProposer",
    "vllm.v1.worker.gpu.spec_decode.speculator:DraftModelSpeculator",
    "vllm_ascend.spec_decode.llm_base_proposer:AscendSpecDecodeBaseProposer",
)
_VENDORS_DETECTION = "vllm_ascend.quantization.utils:maybe_auto_detect_quantization"
_V2_SAMPLER = "vllm.v1.worker.gpu.spec_decode.rejection_sampler:RejectionSampler"

HOOKS = [
    # Configs and models
    Hook(
        "vllm.config.vllm:VllmConfig.try_verify_and_update_config",
        "plugin.lifecycle:read_settings",
        "The one step that every front end takes with a whole config, before any worker starts.",
    ),
    Hook(
        "vllm.model_executor.model_loader.base_loader:BaseModelLoader.create_model",
        "plugin.lifecycle:create_model",
        "Swaps leaves of any model class, between its construction and its weights.",
    ),
    Hook(
        "vllm.sampling_params:SamplingParams.verify",
        "plugin.lifecycle:verify_request",
        "Refuses a request for tokens that a compact head lacks.",
    ),
    Hook(
        "vllm.transformers_utils.config:HFConfigParser.parse",
        "plugin.v0_30.longcat_config:parse_config",
        "LongCat-Flash's config names no model_type, so 0.30 would need its remote code.",
        when=versions.needs_model_type,
    ),
    Hook(
        "vllm_ascend.worker.worker:NPUWorker.reload_weights",
        "models.norms:fold_after_reload",
        "A reload may write to a norm's weight directly, and leave its folded copy behind.",
    ),
    Hook(
        "vllm.config.model:_get_and_verify_dtype",
        "models.delta_net:choose_dtype",
        "Ascend's kernels for a gated delta net take BF16 alone. Only this sees an `auto` dtype.",
    ),
    Hook(
        "vllm.config.vllm:VllmConfig.try_verify_and_update_config",
        "models.delta_net:check_state",
        "Nor do they take a state in float16.",
    ),
    Hook(
        "vllm.config.vllm:VllmConfig.try_verify_and_update_config",
        "plugin.v0_30.cpu_engine:check_config",
        "Without its patches, the CPU backend gives wrong drafts.",
        when=versions.takes_cpu_patches,
    ),
    # Files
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
    # Quantized layers
    Hook(
        "vllm.config.model:ModelConfig._verify_quantization",
        "layers.claim:claim",
        "Takes the checkpoints that vllm-ascend cannot load. vLLM's own way to claim one is not "
        "told where the model is.",
    ),
    Hook(
        _VENDORS_DETECTION,
        "plugin.vendor_config:detect_quantization",
        "It takes our claim for the user's flag, and advises a flag under which loading fails.",
    ),
    Hook(
        _VENDORS_DETECTION,
        "plugin.vendor_config:unfuse_experts",
        "The one call that follows the reading of a checkpoint's headers, and comes before "
        "vllm-ascend reads its own options.",
    ),
    Hook(
        "vllm.v1.worker.gpu_model_runner:GPUModelRunner.reload_weights",
        "layers.reload:reload_weights",
        "vLLM would decode another checkpoint by the running one's quantization_config.",
    ),
    # Wrong answers of stock vLLM
    Hook(
        "vllm.v1.attention.backends.gdn_attn:GDNAttentionMetadataBuilder.__init__",
        "plugin.repairs.first_state:after_builder_init",
        "A prompt of one token would continue from another request's recurrent state.",
    ),
    Hook(
        "vllm.model_executor.layers.rotary_embedding.base:RotaryEmbedding.__init__",
        "plugin.repairs.rotary:after_init",
        "The CPU's kernel misreads the slices that latent attention gives it.",
    ),
    *(
        Hook(
            f"vllm.lora.ops.torch_ops.lora_ops:{operator}",
            "plugin.repairs.lora:expand",
            "A request with no adapter would get the one in the last slot.",
            traced=True,
        )
        for operator in ("bgmv_expand", "bgmv_expand_slice")
    ),
    # Drafting and metrics
    *(
        Hook(
            f"{proposer}.load_model",
            "draft.install:after_loading",
            "A drafter's head is settled only once the proposer has shared the target's.",
        )
        for proposer in _PROPOSERS
    ),
    Hook(
        "vllm.v1.attention.backends.gdn_attn:GDNAttentionMetadataBuilder.__init__",
        "plugin.v0_30.short_steps:after_builder_init",
        "A step with fewer drafts than usual would continue from the wrong recurrent state.",
        when=versions.loses_recurrent_states,
    ),
    Hook(
        "vllm.v1.worker.gpu_model_runner:GPUModelRunner.__init__",
        "plugin.v0_30.short_steps:after_runner_init",
        "The V1 runner hides the accepted tokens from a step with no drafts, or after a pause.",
        when=versions.loses_recurrent_states,
    ),
    Hook(
        "vllm.v1.worker.worker_base:WorkerBase.__init__",
        "plugin.metrics:after_worker_init",
        "Workers choose the kernels, and a server can ask them only through a named method.",
    ),
    Hook(
        "vllm.v1.engine.async_llm:AsyncLLM.get_supported_tasks",
        "plugin.metrics:publish",
        "The one call that every server makes once its workers are ready.",
    ),
    # WeMM
    Hook(
        "vllm.config.vllm:VllmConfig.try_verify_and_update_config",
        "models.wemm.startup:check_config",
        "Refuses options under which WeMM would give other vectors.",
    ),
    Hook(
        "vllm.renderers.registry:RendererRegistry.load_renderer",
        "models.wemm.startup:load_renderer",
        "WeMM has an input format of its own, and vLLM picks a renderer by tokenizer alone.",
    ),
    Hook(
        "vllm.entrypoints.pooling.base.io_processor:PoolingIOProcessor.__init__",
        "models.wemm.startup:create_io_processor",
        "A renderer sees neither a request's instruction nor an input's place in its batch.",
    ),
    # Decisions
    Hook(
        "vllm.entrypoints.serve.engine.serving:BaseServing._log_inputs",
        "head.requests:before_reply",
        "The last step at which a streamed chat on a compact head can still get a 400.",
    ),
    *(
        Hook(
            f"{worker}.load_model",
            "head.beside:after_loading",
            "No extension point sees both a request and its hidden state.",
        )
        for worker in ("vllm.v1.worker.gpu_worker:Worker", "vllm_ascend.worker.worker:NPUWorker")
    ),
    *(
        Hook(f"vllm.v1.core.kv_cache_manager:KVCacheManager.{name}", f"decisions.tails:{how}", why)
        for name, how, why in (
            ("free", "keep", "The prefix cache drops a prompt's last, unfilled block."),
            ("get_computed_blocks", "resume", "So each option would compute that block again."),
            ("take_kv_cache_block_copies", "note_copying", "Not every scheduler copies blocks."),
        )
    ),
    *(
        Hook(target, f"plugin.v0_30.sampler:{wrapper}", reason, when=versions.has_v1_sampler)
        for target, wrapper, reason in (
            (
                "vllm.v1.sample.sampler:Sampler.forward",
                "sample",
                "Beside a decision, 0.30 gives other requests minus infinity as top logprobs.",
            ),
            (
                "vllm.v1.sample.rejection_sampler:RejectionSampler.forward",
                "verify",
                "Beside a draft, 0.30 gives a decision no logprobs, or fails the engine's step.",
            ),
            (
                "vllm_ascend.sample.rejection_sampler:AscendRejectionSampler.forward",
                "verify",
                "The same, in vllm-ascend's copy of that method.",
            ),
            (
                f"{_V2_SAMPLER}._get_logprobs_tensors",
                "gather_named",
                "Beside a draft, 0.30's V2 runner gives a decision no logprobs.",
            ),
            (
                f"{_V2_SAMPLER}._verify",
                "note_requests",
                "The last hook needs to know whose rows it has.",
            ),
        )
    ),
]

# Changes to one object, or for the length of one call, by the module that makes them. Upstream's
# constructors take no layer classes, so a subclass rebinds their names while it calls its base.
LOCAL_PATCHES = {
    "plugin.v0_30.sampler": {
        "compute_topk_scores": "The V2 runner's verifier passes it no requested token ids.",
    },
    "draft.install": {"_apply_head": "Every way to score a draft goes through it."},
    "plugin.v0_30.short_steps": {
        "build": "Continues from the state of the last accepted token.",
        "_update_states": "Notes the accepted tokens of a request before it leaves the batch.",
        "_prepare_inputs": "Restores them when it returns.",
        "_build_attention_metadata": "Hands them to the builder in a step with no drafts.",
    },
    "head.beside": {
        "execute_model": "Notes which requests name a fitted head.",
        "sample_tokens": "Gives those requests that head's scores, in the V1 runner.",
        "sample": "The same, in the V2 runner.",
        "compute_logits": "The V2 runner samples from its result at once.",
    },
    "head.install": {
        "weight_loader": "Keeps the labels' rows as the output layer loads.",
        "load_weights": "Adds a head file's rows, and refuses a head left empty.",
    },
    "layers.audit": {
        "load_weights": "Refuses missing and surplus tensors, which vLLM allows once quantized.",
    },
    "layers.ledger": {"apply": "Notes the tensors that a model's mapper drops on purpose."},
    "layers.model": {
        "_fused_preprocess_type": "vllm-ascend's fused attention would take codes for weights.",
    },
    "models.norms": {"_forward_method": "One NPU kernel, with the 1 already added to its weight."},
    "models.longcat.model": {
        "FlashModel": "Loads the published checkpoint and the one that Transformers saves.",
        "FlashDecoderLayer": "Makes the two changes below.",
        "LongcatMoe": "Identity experts, off CUDA.",
        "extract_layer_index": "vllm-ascend expects one number in a layer's name, not two.",
    },
    "models.longcat.moe": {"FusedMoEFactory": "Kernels must get only real experts."},
    "models.longcat.mtp": {
        "LongCatMultiTokenPredictorLayer": "Adds the NPU's norms and the changes below.",
        "ReplicatedLinear": "eh_proj is column-parallel.",
        "MultiHeadLatentAttentionWrapper": "Names its cache by the drafter's layer.",
        "DeepseekV2MLP": "Is named as in the checkpoint, for ignore lists.",
        "VocabParallelEmbedding": "The target's is shared, so none is allocated.",
        "ParallelLMHead": "The same.",
    },
    "models.wemm.batches": {
        "get_request_factory_online": "Passes on the instruction and each input's place.",
        "get_request_factory_offline": "Passes on each input's place.",
        "render": "Names the input that was refused.",
    },
    "quantizer.scoring": {"compute_logits": "`compare` needs every position's whole distribution."},
    "plugin.repairs.first_state": {
        "build": "Clears the slot of a request that has no context yet."
    },
    "plugin.repairs.rotary": {"_forward_method": "Takes the native path for heads that lie apart."},
    "plugin.unsupported": {"create_model_config": "Refuses the plugin's features on another vLLM."},
}


@functools.cache
def install() -> None:
    after_import("vllm.model_executor.layers.quantization", _register_quantization)
    after_import("vllm.model_executor.models.registry", _register_models)
    after_import("vllm.model_executor.models.config", _register_config_steps)
    for hook in HOOKS:
        hook.install()


def _register_quantization(_: ModuleType) -> None:
    importlib.import_module("vllm_ext_ascend.layers.config")


def _register_models(registry: ModuleType) -> None:
    for architecture, path in CLASSES.items():
        registry.ModelRegistry.register_model(architecture, f"vllm_ext_ascend.models.{path}")


def _register_config_steps(config: ModuleType) -> None:
    config.MODELS_CONFIG_MAP[WEMM] = config.MODELS_CONFIG_MAP["Qwen3_5ForConditionalGeneration"]
