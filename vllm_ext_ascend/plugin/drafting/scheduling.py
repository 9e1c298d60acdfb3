"""Run the policy in the scheduler, whose one decision reaches every rank with the step.

It times the outputs as they arrive there, so nothing waits for the device on its account.
"""

import functools
import math
import time
from collections.abc import Callable
from typing import Any

from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager

from vllm_ext_ascend.constants import KEY
from vllm_ext_ascend.draft.policy import Policy, Step
from vllm_ext_ascend.draft.skipped import Blocks, Scheduled, SkippedTokens
from vllm_ext_ascend.errors import InputError
from vllm_ext_ascend.logs import logger
from vllm_ext_ascend.patching import wrap
from vllm_ext_ascend.plugin import drafting, versions

_LOG_SECONDS = 10


def after_workers_start(original: Callable[..., Any], core: Any, *args: Any, **kwargs: Any) -> Any:
    """The engine builds its scheduler next, from a class that Ascend or the user may have set."""
    cache_config = original(core, *args, **kwargs)
    if drafting.used(core.vllm_config):
        kind = core.vllm_config.scheduler_config.get_scheduler_cls()
        if not hasattr(kind, "_update_after_schedule"):
            raise InputError(
                f"{KEY}.draft_length needs a scheduler like that of vLLM {versions.TESTED[-1]}, "
                f"which {kind.__name__} is not; drop the setting"
            )
        wrap(kind, "__init__", functools.partial(_build_scheduler, core))
    return cache_config


def _build_scheduler(
    core: Any, original: Callable[..., None], scheduler: Any, *args: Any, **kwargs: Any
) -> None:
    type(scheduler).__init__ = original
    original(scheduler, *args, **kwargs)
    group = core.collective_rpc(drafting.WORKER_METHOD)[0]
    skipped = _skipped_tokens(scheduler.kv_cache_manager, core.vllm_config, group)
    core.ext_ascend_drafts = drafts = Drafts(scheduler, skipped)
    setattr(core, drafting.ENGINE_METHOD, drafts.status)


def _skipped_tokens(cache: Any, config: Any, group: int | str) -> SkippedTokens | None:
    """`group` is the drafter's in the KV cache, or else why it cannot pause."""
    managers, blocks = cache.coordinator.single_type_managers, None
    # A window frees blocks that a late write would still go to.
    if isinstance(group, int) and type(managers[group]) is not FullAttentionManager:
        group = "its cache does not keep every token"
    if isinstance(group, str):
        logger.info("The drafter also runs in steps with no drafts, because %s", group)
        return None
    if cache.enable_caching:
        size = managers[group].block_size
        blocks = Blocks(size, lambda name: cache.get_block_ids(name)[group], cache.evict_blocks)
    reads_hidden_states = config.speculative_config.method != "draft_model"
    return SkippedTokens(
        reads_hidden_states, config.scheduler_config.max_num_batched_tokens, blocks
    )


class Drafts:
    def __init__(self, scheduler: Any, skipped: SkippedTokens | None) -> None:
        """With no `skipped`, the drafter never pauses."""
        self.policy, self.skipped = Policy(scheduler.num_spec_tokens), skipped
        self._scheduler = scheduler
        self._length = 0
        self._logged_at, self._logged_length, self._logged_gain = -math.inf, -1, 1.0
        wrap(scheduler, "_update_after_schedule", self._plan)
        wrap(scheduler, "update_from_output", self._learn)
        wrap(scheduler, "update_draft_token_ids", self._trim)
        wrap(scheduler.kv_cache_manager, "free", self._release)

    def status(self) -> dict[str, Any]:
        policy = self.policy
        chances = policy.acceptance.chances()
        return {"length": policy.length, "acceptance": chances, "gain": policy.gain}

    def _plan(self, original: Callable[[Any], None], step: Any) -> None:
        if step.num_scheduled_tokens:
            drafts = step.scheduled_spec_decode_tokens
            batch, verified = [], set()
            for name, new in step.num_scheduled_tokens.items():
                request, count = self._scheduler.requests[name], len(drafts.get(name, ()))
                computed = request.num_computed_tokens
                prefill = new - count > 1 or computed < request.num_prompt_tokens
                batch.append(Scheduled(name, computed, new, prefill, request.all_token_ids))
                verified.add(count)
            length = self.policy.choose(len(batch), self.skipped.behind if self.skipped else 0)
            self._length = step.num_spec_tokens_to_schedule = length
            caught_up = 0
            if self.skipped:
                plan = self.skipped.plan(batch, drafts=bool(length or max(verified)))
                caught_up = sum(span.end - span.start for span in plan.spans)
                setattr(step, drafting.PLAN, plan)
            prefills = any(each.prefill for each in batch)
            self.policy.begin(Step(len(batch), length, verified == {length}, prefills, caught_up))
        original(step)

    def _learn(self, original: Callable[..., Any], step: Any, output: Any, *args: Any) -> Any:
        if step.num_scheduled_tokens:
            now, drafts = time.perf_counter(), step.scheduled_spec_decode_tokens
            sampled = zip(output.req_ids, output.sampled_token_ids or (), strict=False)
            verdicts = [(len(drafts[n]), len(new) - 1) for n, new in sampled if new and n in drafts]
            self.policy.finish(now, verdicts)
            self._log(now)
        return original(step, output, *args)

    def _trim(self, original: Callable[[Any], None], drafts: Any) -> None:
        """Where the drafter's context is too short, the V1 runner offers a full row of zeros."""
        drafts.draft_token_ids = [row[: self._length] for row in drafts.draft_token_ids]
        original(drafts)

    def _release(self, original: Callable[..., None], request: Any, *args: Any) -> None:
        if self.skipped:
            self.skipped.release(request.request_id, request.num_computed_tokens)
        original(request, *args)

    def _log(self, now: float) -> None:
        policy = self.policy
        if not policy.costs.measured or now < self._logged_at + _LOG_SECONDS:
            return
        if policy.length != self._logged_length or abs(policy.gain / self._logged_gain - 1) > 0.1:
            self._logged_at, self._logged_length, self._logged_gain = (
                now,
                policy.length,
                policy.gain,
            )
            logger.info(
                "Draft length: %d; acceptance by position: %s; estimated speed: %.2f times that "
                "with no drafts",
                policy.length,
                ", ".join(f"{chance:.0%}" for chance in policy.acceptance.chances()),
                policy.gain,
            )
