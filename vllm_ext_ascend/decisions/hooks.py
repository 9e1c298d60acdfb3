"""Where this package enters vLLM."""

from vllm_ext_ascend.compat import has_v1_sampler
from vllm_ext_ascend.patching import Hook

_V2 = "vllm.v1.worker.gpu.spec_decode.rejection_sampler:RejectionSampler"

HOOKS = [
    Hook(target, f"decisions.sampler:{wrapper}", reason, when=has_v1_sampler)
    for target, wrapper, reason in (
        (
            "vllm.v1.sample.sampler:Sampler.forward",
            "sample",
            "Beside a decision, 0.30 gives other requests minus infinity for their top logprobs.",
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
            f"{_V2}._get_logprobs_tensors",
            "gather_named",
            "Beside a draft, 0.30's V2 runner gives a decision no logprobs.",
        ),
        (f"{_V2}._verify", "note_requests", "The last hook needs to know whose rows it has."),
    )
]
