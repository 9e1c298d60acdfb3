"""Where this package enters vLLM."""

from vllm_ext_ascend.compat import has_v1_sampler
from vllm_ext_ascend.patching import Hook

_SAMPLER = "vllm.v1.sample.sampler:Sampler"

HOOKS = [
    Hook(
        f"{_SAMPLER}.forward",
        "decisions.sampler:note_top_count",
        "The next hook needs to know how many top logprobs the batch asks for.",
        has_v1_sampler,
    ),
    Hook(
        f"{_SAMPLER}.gather_specific_token_logprobs",
        "decisions.sampler:add_top_tokens",
        "Beside a decision, 0.30 gives other requests minus infinity for their top logprobs.",
        has_v1_sampler,
    ),
]
