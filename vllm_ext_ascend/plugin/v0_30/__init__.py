"""What vLLM 0.30 needs, mostly for its V1 runner, which 0.34 dropped.

Once the floor reaches 0.34, this folder is deleted, with the lines of features.py that name it.
"""

import functools
import os

from vllm_ext_ascend.plugin import uses, versions
from vllm_ext_ascend.plugin.binding import After, Feature, Hook, private

_OldHook = functools.partial(Hook, when=lambda: versions.before("0.34"))
_OldAfter = functools.partial(After, when=lambda: versions.before("0.34"))
_old_names = functools.partial(private, when=lambda: versions.before("0.34"))
_short_steps = functools.partial(_old_names, "plugin.v0_30.short_steps")
_V1_RUNNER = "vllm.v1.worker.gpu_model_runner:GPUModelRunner"
_GDN = "vllm.v1.attention.backends.gdn_attn:GDNAttentionMetadataBuilder"
_PROPOSER = "vllm.v1.spec_decode.llm_base_proposer:SpecDecodeBaseProposer"
_VENDORS_PROPOSER = "vllm_ascend.spec_decode.llm_base_proposer:AscendSpecDecodeBaseProposer"
_V2_SAMPLER = "vllm.v1.worker.gpu.spec_decode.rejection_sampler:RejectionSampler"


def _marlin_rounds_inputs() -> bool:
    asked = os.environ.get("VLLM_MARLIN_INPUT_DTYPE", "")
    return asked.lower() == "int8" and versions.before("0.35")


DECISIONS = [
    _OldHook(
        "vllm.v1.sample.sampler:Sampler.forward",
        "plugin.v0_30.sampler:sample",
        "Beside a decision, other requests get minus infinity as top logprobs.",
    ),
    *(
        _OldHook(
            f"{verifier}.forward",
            "plugin.v0_30.sampler:verify",
            "Beside a draft, a decision gets no logprobs, or fails the engine's step.",
        )
        for verifier in (
            "vllm.v1.sample.rejection_sampler:RejectionSampler",
            "vllm_ascend.sample.rejection_sampler:AscendRejectionSampler",
        )
    ),
    _OldHook(
        f"{_V2_SAMPLER}._get_logprobs_tensors",
        "plugin.v0_30.sampler:gather_named",
        "Beside a draft, the V2 runner gives a decision no logprobs.",
    ),
    _OldHook(
        f"{_V2_SAMPLER}._verify",
        "plugin.v0_30.sampler:note_requests",
        "The last hook needs to know whose rows it has.",
    ),
    *_old_names("plugin.v0_30.sampler", _V2_SAMPLER.partition(":")[0], "compute_topk_scores"),
]
HEADS = _old_names("head.beside", _V1_RUNNER, "execute_model", "sample_tokens")
DRAFT_HEAD = [
    _OldAfter(
        f"{proposer}.load_model",
        "draft.install:after_loading",
        "The V1 runner's proposers, which also share the target's head as they load.",
    )
    for proposer in (_PROPOSER, _VENDORS_PROPOSER)
]
DRAFT_LENGTH = [
    _OldHook(
        "vllm.config.vllm:VllmConfig._get_v2_model_runner_unsupported_features",
        "plugin.v0_30.proposer:keep_off_v2",
        "The V2 runner always makes all its drafts, so the V1 runner has to serve.",
    ),
    *_old_names("plugin.drafting.pausing", _V1_RUNNER, "execute_model"),
    *_old_names("plugin.v0_30.proposer", _PROPOSER, "propose", "_last_draft_probs"),
    *_old_names("plugin.v0_30.proposer", _VENDORS_PROPOSER, "_propose", "_seq_lens_cpu"),
]
LONGCAT = [
    Hook(
        "vllm.transformers_utils.config:HFConfigParser.parse",
        "plugin.v0_30.longcat_config:parse_config",
        "LongCat-Flash's config names no model_type, so vLLM would need its remote code.",
        when=lambda: versions.before("0.32"),
    )
]
FEATURES = [
    Feature(
        "The fix for a pipeline on Ascend",
        [
            _OldAfter(
                "vllm.config.vllm:VllmConfig.try_verify_and_update_config",
                "plugin.v0_30.pipeline:check_config",
                "After a prompt in pieces, every other token would follow from a wrong one.",
            )
        ],
        lambda c: uses.device("npu") and c.parallel_config.pipeline_parallel_size > 1,
    ),
    Feature(
        "Scoring many options together",
        [
            _OldHook(
                "vllm.v1.worker.utils:copy_kv_cache_blocks_inplace",
                "plugin.v0_30.many_options:copy_blocks",
                "On a CPU, copying a block for each option would take a fifth of a decision.",
            ),
            _OldHook(
                "vllm.v1.worker.gpu_model_runner:GPUModelRunner._get_prompt_logprobs_dict",
                "plugin.v0_30.many_options:score_paths",
                "The V1 runner would read the whole output layer once for each option.",
            ),
        ],
        lambda _: uses.decision_routes(),
        optional=True,
    ),
    Feature(
        "The fix for drafts on a gated delta net",
        [
            _OldAfter(
                f"{_GDN}.__init__",
                "plugin.v0_30.short_steps:after_builder_init",
                "A step with fewer drafts than usual would continue from the wrong state.",
            ),
            _OldAfter(
                f"{_V1_RUNNER}.__init__",
                "plugin.v0_30.short_steps:after_runner_init",
                "It hides the accepted tokens from a step with no drafts, or after a pause.",
            ),
            _OldHook(
                "vllm._custom_ops:causal_conv1d_update_cpu",
                "plugin.v0_30.short_steps:convolve",
                "With AMX, such a step would leave the convolution's state in the wrong place.",
            ),
            *_short_steps(_GDN, "build"),
            *_short_steps(
                _V1_RUNNER, "_update_states", "_prepare_inputs", "_build_attention_metadata"
            ),
            *_short_steps("vllm_ascend.ops.gdn:AscendGatedDeltaNetAttention", "_forward_core"),
            *_short_steps(
                "vllm_ascend.worker.model_runner_v1:NPUModelRunner", "_sync_num_accepted_tokens"
            ),
        ],
        lambda c: uses.delta_net(c) and c.speculative_config,
    ),
    Feature(
        "The fix for a reload on a CPU",
        [
            _OldHook(
                "vllm.v1.worker.gpu_worker:Worker.reload_weights",
                "plugin.v0_30.cpu_engine:reload_weights",
                "The CPU backend does not pack a tied output layer again, nor, without its patch, "
                "the experts that it reloads.",
            )
        ],
        lambda _: uses.device("cpu"),
    ),
    Feature(
        "The check of scales for Marlin's int8 inputs",
        [
            Hook(
                f"vllm.model_executor.{owner}.process_weights_after_loading",
                "plugin.v0_30.marlin_inputs:check_scales",
                "With int8 inputs, Marlin would read a negative scale as a large positive one.",
                when=_marlin_rounds_inputs,
            )
            for owner in (
                "kernels.linear.mixed_precision.marlin:MarlinLinearKernel",
                "layers.quantization.compressed_tensors.compressed_tensors_moe."
                "compressed_tensors_moe_wna16:CompressedTensorsWNA16MoEMethod",
            )
        ],
        lambda _: _marlin_rounds_inputs(),
    ),
    Feature(
        "The check of the CPU backend's patches",
        [
            _OldAfter(
                "vllm.config.vllm:VllmConfig.try_verify_and_update_config",
                "plugin.v0_30.cpu_engine:check_config",
                "Without its patches, the CPU backend gives wrong drafts.",
            )
        ],
        lambda c: (
            uses.device("cpu") and (uses.mtp(c) or uses.architecture(c, "LongcatFlashForCausalLM"))
        ),
    ),
]
