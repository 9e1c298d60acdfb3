"""Choose the options that a user left open, and find what would make a model fit."""

import contextlib
import itertools
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from typing import Any

from vllm_ext_ascend.errors import InputError
from vllm_ext_ascend.planning.budget import Budget, Model, with_context
from vllm_ext_ascend.planning.chips import CHIPS
from vllm_ext_ascend.planning.launch import Launch

SIZES = ("tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size")
MOST_DEVICES = 256
# A context is shortened in these steps, with some room to spare, since the reserve is an estimate.
_STEP, _SAFE_SHARE = 4096, 0.8


@dataclass(frozen=True)
class Search:
    """The user gave the options in `fixed`. `check` refuses what other parts of the plugin would.

    `mtp` is the `--speculative-config` to add if there is room for it.
    """

    model: Model
    memory: int
    fixed: Collection[str] = ()
    check: Callable[[Launch], None] = lambda _: None
    mtp: dict[str, Any] | None = None

    def exactly(self, launch: Launch) -> Budget:
        """Refuse a launch as start-up would, and say which sizes would do."""
        self.check(launch)
        try:
            return self.model.budget(launch, self.memory)
        except InputError as error:
            one = replace(launch, tensor_parallel_size=1, decode_context_parallel_size=1)
            if ";" in str(error) or not (sizes := self.tensor_sizes(one)):
                raise
            raise InputError(f"{error}; use one of {', '.join(map(str, sizes))}") from None

    def tensor_sizes(self, launch: Launch) -> dict[int, Budget]:
        """Return each valid tensor-parallel size, with any option that it needs."""
        heads = self.model.stored.heads or 64
        sizes = (size for size in range(1, heads + 1) if not heads % size)
        found = {size: self._valid(replace(launch, tensor_parallel_size=size)) for size in sizes}
        return {size: budget for size, budget in found.items() if budget}

    def best(self, launch: Launch, devices: int) -> Budget:
        """Return the first launch on at most `devices` that fits, or else the roomiest."""
        tried = []
        for budget in self._spread(launch, devices):
            tried.append(budget := self._completed(budget))
            if budget.fits:
                return budget
        return max(tried, key=lambda budget: budget.room(budget.tightest))

    def least(self, launch: Launch) -> Budget | None:
        """Return the launch that fits on the fewest devices, whatever sizes the user gave."""
        free = replace(self, fixed={*self.fixed} - {*SIZES})
        launch = replace(launch, **dict.fromkeys(SIZES, 1))  # type: ignore[arg-type]
        sizes = free.tensor_sizes(launch)
        whole = min(budget.weight_bytes * size for size, budget in sizes.items())
        for size, stages in sorted(free._shapes(sizes, MOST_DEVICES), key=_fewest_devices):
            if size * stages * self.memory > whole:
                budget = free._valid(replace(sizes[size].launch, pipeline_parallel_size=stages))
                if budget and (budget := free._completed(budget)).fits:
                    return budget
        return None

    def _spread(self, launch: Launch, devices: int) -> Iterator[Budget]:
        if "tensor_parallel_size" in self.fixed:
            yield self.exactly(launch)
            return
        sizes = self.tensor_sizes(launch) or {1: self.exactly(launch)}
        devices //= launch.devices
        widest = max((size for size in sizes if size <= devices), default=min(sizes))
        yield sizes[widest]
        if "pipeline_parallel_size" not in self.fixed:
            for size, stages in sorted(self._shapes(sizes, devices), key=_fewest_devices):
                piped = replace(sizes[size].launch, pipeline_parallel_size=stages)
                if size * stages > widest and (budget := self._valid(piped)):
                    yield budget

    def _shapes(self, sizes: Collection[int], devices: int) -> Iterator[tuple[int, int]]:
        """A pipeline is for what tensor parallelism over a whole node cannot hold."""
        node = CHIPS[self.model.device.chip].per_node
        widest = max((size for size in sizes if size <= node), default=min(sizes))
        yield from ((size, 1) for size in sizes if size <= devices)
        most = min(devices // widest, self.model.stored.layers)
        yield from ((widest, stages) for stages in range(2, most + 1))

    def _valid(self, launch: Launch) -> Budget | None:
        ways: list[dict[str, Any]] = []
        if self.model.stored.experts:
            ways.append({"enable_expert_parallel": True})
        if self.model.stored.config.get("vision_config"):
            ways.append({"mm_encoder_tp_mode": "data"})
        ways = [way for way in ways if way.keys().isdisjoint(self.fixed)]
        for count in range(len(ways) + 1):
            for chosen in itertools.combinations(ways, count):
                changed = replace(launch, **{k: v for way in chosen for k, v in way.items()})
                with contextlib.suppress(InputError):
                    self.check(changed)
                    return self.model.budget(changed, self.memory)
        return None

    def _completed(self, budget: Budget) -> Budget:
        """Add MTP, and shorten the context if the cache cannot hold one request of it."""
        options = [budget]
        if self.mtp and budget.launch.pipeline_parallel_size == 1:
            drafting = self._valid(replace(budget.launch, speculative_config=self.mtp))
            options[:0] = [drafting] if drafting else []
        for option in options:
            if option.fits:
                return option
            longest = int(option.longest_request * _SAFE_SHARE) // _STEP * _STEP
            if "max_model_len" not in self.fixed and longest:
                return with_context(option, longest)
        return budget


def _fewest_devices(shape: tuple[int, int]) -> tuple[int, int]:
    return shape[0] * shape[1], shape[1]
