"""Where this package enters vLLM."""

from vllm_ext_ascend.compat import vllm_line
from vllm_ext_ascend.patching import Hook

_PROPOSERS = (
    "vllm.v1.spec_decode.llm_base_proposer:SpecDecodeBaseProposer",
    "vllm.v1.worker.gpu.spec_decode.speculator:DraftModelSpeculator",
    "vllm_ascend.spec_decode.llm_base_proposer:AscendSpecDecodeBaseProposer",
)


def _loses_states() -> bool:
    return vllm_line() == "0.30"


HOOKS = [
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
        "draft.short_steps:after_builder_init",
        "A step with fewer drafts than usual would continue from the wrong recurrent state.",
        when=_loses_states,
    ),
    Hook(
        "vllm.v1.worker.gpu_model_runner:GPUModelRunner.__init__",
        "draft.short_steps:after_runner_init",
        "The V1 runner hides the accepted tokens from a step with no drafts, or after a pause.",
        when=_loses_states,
    ),
    Hook(
        "vllm.v1.worker.worker_base:WorkerBase.__init__",
        "metrics:after_worker_init",
        "Workers choose the kernels, and a server can ask them only through a named method.",
    ),
    Hook(
        "vllm.v1.engine.async_llm:AsyncLLM.get_supported_tasks",
        "metrics:publish",
        "The one call that every server makes once its workers are ready.",
    ),
]
