"""`"draft_length": "auto"`: the scheduler chooses each step's length, and the workers follow."""

from vllm_ext_ascend.plugin import uses, v0_30, versions
from vllm_ext_ascend.plugin.binding import Hook

# vLLM varies the length only if it has a table by batch size. This one stands for "any length".
ANY_BATCH = (1, 2**31 - 1)
PLAN = "ext_ascend_plan"  # An attribute of a step's SchedulerOutput.
WORKER_METHOD, ENGINE_METHOD = "ext_ascend_follow_plans", "ext_ascend_draft_status"

HOOKS = [
    Hook(
        "vllm.v1.engine.core:EngineCore._initialize_kv_caches",
        "plugin.drafting.scheduling:after_workers_start",
        "The last step before the scheduler is built. vLLM's own way, --scheduler-cls, is taken by "
        "Ascend, and a hook on __init__ would bind too late, since that loads the plugins.",
    ),
    Hook(
        "vllm.v1.worker.worker_base:WorkerBase.__init__",
        "plugin.drafting.pausing:after_worker_init",
        "An engine can ask its workers only through a named method.",
    ),
    Hook(
        "vllm.v1.spec_decode.dynamic.utils:build_dynamic_sd_schedule_lookup",
        "plugin.drafting.config:every_length",
        "Graphs are captured only for the lengths that the table gives to some batch size.",
        when=lambda: not versions.before("0.34"),
    ),
    *v0_30.DRAFT_LENGTH,
]


def used(config: object) -> bool:
    return uses.setting(config, "draft_length")
