"""Logging that shows up in vLLM's log without importing vLLM."""

import logging

# A child of vLLM's logger takes its handler and level. Without vLLM, warnings reach stderr.
logger = logging.getLogger("vllm.ext_ascend")
