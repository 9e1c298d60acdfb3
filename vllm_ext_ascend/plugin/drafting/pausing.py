"""Follow the scheduler's plans in a worker: skip the drafter, and later catch it up."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from vllm_ext_ascend.draft.backlog import Backlog, Pass
from vllm_ext_ascend.draft.skipped import Plan
from vllm_ext_ascend.patching import wrap
from vllm_ext_ascend.plugin import drafting, versions


def after_worker_init(worker: Any) -> None:
    if drafting.used(worker.vllm_config):
        setattr(worker, drafting.WORKER_METHOD, functools.partial(_follow_plans, worker))


def _follow_plans(worker: Any) -> int | str:
    """Return the drafter's group in the KV cache, or else why it cannot pause."""
    if versions.before("0.34"):
        from vllm_ext_ascend.plugin.v0_30.proposer import PausingProposer as Kind
    else:
        from vllm_ext_ascend.plugin.drafting.speculator import (  # type: ignore[assignment]
            PausingSpeculator as Kind,
        )
    pausing = Kind(worker.model_runner)
    return pausing.obstacle() or pausing.groups[0].kv_cache_group_id


class Pausing:
    """A subclass wraps one runner's call of its drafter. `groups` are the drafter's attention."""

    KNOWN: Sequence[str]  # The classes whose first pass it can repeat.

    def __init__(self, runner: Any, drafter: Any, groups: Sequence[Any]) -> None:
        self.runner, self.drafter, self.groups = runner, drafter, groups
        self.reads_hidden_states = runner.speculative_config.method != "draft_model"
        self.backlog = Backlog(drafter.max_num_tokens, runner.device)
        self._plan: Plan | None = None
        wrap(runner, "execute_model", self._note_plan)

    def obstacle(self) -> str | None:
        drafter, name = self.drafter, type(self.drafter).__name__
        config = drafter.draft_model_config.hf_text_config
        if self.runner.vllm_config.kv_transfer_config is not None:
            return "a KV connector may copy its cache at any time"
        if name.removeprefix("Ascend") not in self.KNOWN:
            return f"the plugin cannot catch up a {name}"
        sparse = any(getattr(config, key, None) for key in ("index_topk", "compress_ratios"))
        if len(self.groups) != 1 or sparse:
            return "it has several kinds of cache"
        if drafter.supports_mm_inputs and not self.reads_hidden_states:
            return "it reads images or other media, which are not kept"
        return None

    def take_plan(self) -> Plan:
        """Warm-up and dummy steps have none, and run as they would without the plugin."""
        plan, self._plan = self._plan, None
        return plan or Plan(pause=False)

    def passes(self, plan: Plan, requests: Sequence[str]) -> Iterator[Pass]:
        return self.backlog.passes(plan.spans, requests) if plan.spans else iter(())

    def _note_plan(
        self, original: Callable[..., Any], scheduler_output: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if self._plan is not None:  # The runner left the drafter out, so what is kept has a gap.
            self.backlog.forget()
        self.backlog.forget(scheduler_output.finished_req_ids)
        self.backlog.forget(scheduler_output.preempted_req_ids or ())
        self._plan = getattr(scheduler_output, drafting.PLAN, None)
        return original(scheduler_output, *args, **kwargs)
