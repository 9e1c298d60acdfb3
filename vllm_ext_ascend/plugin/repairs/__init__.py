"""Faults of vLLM that give wrong answers with no error. A model is refused without its repair."""

from vllm_ext_ascend.plugin import uses, versions
from vllm_ext_ascend.plugin.binding import After, Feature, Hook, private

_CONFIG = "vllm.config.vllm:VllmConfig.try_verify_and_update_config"
_CPU_START = "vllm.v1.worker.cpu_worker:CPUWorker.init_device"
_GDN = "vllm.v1.attention.backends.gdn_attn:GDNAttentionMetadataBuilder"

FEATURES = [
    Feature(
        "The fix for a gated delta net's first state",
        [
            After(
                f"{_GDN}.__init__",
                "plugin.repairs.first_state:after_builder_init",
                "A prompt of one token would continue from another request's recurrent state.",
                when=lambda: versions.before("0.35"),
            ),
            Hook(
                "vllm.v1.core.sched.scheduler:Scheduler._update_after_schedule",
                "plugin.repairs.first_state:unpad",
                "With drafts, such a prompt is padded, and the state would take in the padding.",
            ),
            *private("plugin.repairs.first_state", _GDN, "build"),
        ],
        uses.delta_net,
    ),
    Feature(
        "The fix for gpt-oss's window on Ascend",
        [
            After(
                "vllm_ascend.attention.attention_v1:AscendAttentionBackendImpl.__init__",
                "plugin.repairs.sinks:after_init",
                "Attention with sinks would see one token more than its window.",
            )
        ],
        lambda c: uses.architecture(c, "GptOssForCausalLM") and uses.device("npu"),
    ),
    Feature(
        "The fix for the logprobs of named tokens on the 310P",
        [
            Hook(
                f"vllm_ascend._310p.worker.v2.{target}",
                f"plugin.repairs.named_logprobs:{wrapper}",
                "Its samplers ignore `logprob_token_ids`, so no decision could be scored.",
                when=lambda: not versions.before("0.35"),
            )
            for target, wrapper in (
                ("sampler:Ascend310PSampler.add_request", "add_request"),
                ("sampler:Ascend310PSampler.__call__", "sample"),
                ("rejection_sampler:RejectionSampler310V2.__call__", "sample"),
            )
        ],
        lambda _: uses.device("npu"),
        optional=True,  # A decision then fails, and says that it was not scored.
    ),
    Feature(
        "The fix for a video's pixels",
        [
            After(
                _CONFIG,
                "plugin.repairs.video_norm:check_config",
                "On the device, they would be normalized as an image's are.",
            )
        ],
        lambda c: getattr(c.model_config.multimodal_config, "mm_device_do_normalize", False),
    ),
    Feature(
        "The fix for latent attention on a CPU",
        [
            After(
                "vllm.model_executor.layers.rotary_embedding.base:RotaryEmbedding.__init__",
                "plugin.repairs.rotary:after_init",
                "The CPU's kernel misreads the slices that latent attention gives it.",
            ),
            After(
                _CONFIG,
                "plugin.repairs.amx:choose_latent_attention",
                "With AMX, it would give nonsense in float16 and stop in float32.",
            ),
            *private(
                "plugin.repairs.rotary", "vllm.model_executor.custom_op:CustomOp", "_forward_method"
            ),
        ],
        lambda c: uses.device("cpu") and uses.latent_attention(c),
    ),
    Feature(
        "The fix for W4A16 on AMX",
        [
            Hook(
                _CPU_START,
                "plugin.repairs.amx:keep_inputs_exact",
                "Its inputs would be rounded, and a model with outliers would give nonsense.",
            ),
            Hook(
                "vllm.model_executor.layers.fused_moe.experts.cpu_moe:CPUExpertsInt4.__init__",
                "plugin.repairs.amx:refuse_rounded_experts",
                "Its kernel for experts has no exact path.",
            ),
        ],
        lambda c: uses.device("cpu") and any(uses.quantizations(c)),
    ),
    Feature(
        "The request for AMX's registers",
        [
            Hook(
                _CPU_START,
                "plugin.repairs.amx:request_tiles",
                "Without it, attention can die of an illegal instruction.",
            )
        ],
        lambda _: uses.device("cpu"),
        optional=True,  # Most models call oneDNN first, which asks too.
    ),
    Feature(
        "The fix for requests with no LoRA adapter",
        [
            Hook(
                f"vllm.lora.ops.torch_ops.lora_ops:{operator}",
                "plugin.repairs.lora:expand",
                "A request with no adapter would get the one in the last slot.",
                traced=True,
            )
            for operator in ("bgmv_expand", "bgmv_expand_slice")
        ],
        lambda c: c.lora_config and uses.device("cpu", "npu"),
    ),
]
