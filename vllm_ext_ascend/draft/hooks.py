"""Where this package enters vLLM."""

from vllm_ext_ascend.patching import Hook

HOOKS = [
    Hook(
        "vllm.v1.spec_decode.llm_base_proposer:SpecDecodeBaseProposer.load_model",
        "draft.install:after_loading",
        "A drafter's head is settled only once the proposer has shared the target's.",
    ),
]
