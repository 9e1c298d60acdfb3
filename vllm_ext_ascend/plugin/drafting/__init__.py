"""`"draft_length": "auto"`: the scheduler chooses each step's length, and the workers follow."""

import functools

from vllm_ext_ascend.plugin import uses, v0_30, versions
from vllm_ext_ascend.plugin.binding import After, Hook, private

# vLLM varies the length only if it has a table by batch size. This one stands for "any length".
ANY_BATCH = (1, 2**31 - 1)
PLAN = "ext_ascend_plan"  # An attribute of a step's SchedulerOutput.
WORKER_METHOD, ENGINE_METHOD = "ext_ascend_follow_plans", "ext_ascend_draft_status"

_SPECULATORS = "vllm.v1.worker.gpu.spec_decode"
_in_scheduler = functools.partial(private, "plugin.drafting.scheduling")
_in_speculator = functools.partial(
    private, "plugin.drafting.speculator", when=lambda: not versions.before("0.34")
)

HOOKS = [
    Hook(
        "vllm.v1.engine.core:EngineCore._initialize_kv_caches",
        "plugin.drafting.scheduling:after_workers_start",
        "The last step before the scheduler is built. vLLM's own way, --scheduler-cls, is taken by "
        "Ascend, and a hook on __init__ would bind too late, since that loads the plugins.",
    ),
    After(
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
    *_in_scheduler(
        "vllm.v1.core.sched.scheduler:Scheduler",
        *("__init__", "_update_after_schedule", "update_from_output", "update_draft_token_ids"),
    ),
    *_in_scheduler("vllm.v1.core.kv_cache_manager:KVCacheManager", "free"),
    *private(
        "plugin.drafting.pausing", "vllm.v1.worker.gpu.model_runner:GPUModelRunner", "execute_model"
    ),
    *_in_speculator(f"{_SPECULATORS}.speculator:DraftModelSpeculator", "_prepare_eplb_forward"),
    *_in_speculator(
        f"{_SPECULATORS}.standalone_ar.speculator:StandaloneARSpeculator", "propose", "_run_model"
    ),
    *_in_speculator(
        f"{_SPECULATORS}.target_dependent_ar.speculator:TargetDependentARSpeculator",
        *("propose", "_run_model"),
    ),
    *v0_30.DRAFT_LENGTH,
]


def used(config: object) -> bool:
    return uses.setting(config, "draft_length")
