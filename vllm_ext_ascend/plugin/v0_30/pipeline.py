"""Schedule a pipeline in step on vllm-ascend 0.30's V1 runner.

It holds a request back until its last step's token has come, but lets it go at any step's output.
After a prompt in pieces, an earlier piece's output does so, and the request then reads old tokens.
"""

from typing import Any

from vllm_ext_ascend.errors import InputError
from vllm_ext_ascend.logs import logger
from vllm_ext_ascend.plugin import uses


def check_config(config: Any) -> None:
    scheduler = config.scheduler_config
    staged = config.parallel_config.pipeline_parallel_size > 1 and scheduler.enable_chunked_prefill
    if not (staged and uses.device("npu")) or config.use_v2_model_runner:
        return
    if scheduler.async_scheduling:
        raise InputError(
            "with a pipeline, vllm-ascend 0.30 answers wrongly after a prompt that came in pieces; "
            "drop --async-scheduling"
        )
    if scheduler.async_scheduling is None:
        logger.info("Scheduling is synchronous, since a pipeline would otherwise read old tokens")
        scheduler.async_scheduling = False
