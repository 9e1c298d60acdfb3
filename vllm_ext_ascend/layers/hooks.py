"""Where this package enters vLLM."""

from vllm_ext_ascend.patching import Hook

HOOKS = [
    Hook(
        "vllm.config.model:ModelConfig._verify_quantization",
        "layers.claim:claim",
        "Takes the checkpoints that vllm-ascend cannot load. vLLM's own way to claim one is not "
        "told where the model is.",
    ),
]
