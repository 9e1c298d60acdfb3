"""Where this package enters vLLM."""

from vllm_ext_ascend.patching import Hook

HOOKS: list[Hook] = []
