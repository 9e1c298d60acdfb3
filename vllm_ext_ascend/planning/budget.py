"""How one launch fills a device: weights, a reserve for each step, and the rest as cache."""

import bisect
import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace

from vllm_ext_ascend.constants import LOADER, METHOD
from vllm_ext_ascend.errors import InputError
from vllm_ext_ascend.planning import refusals
from vllm_ext_ascend.planning.anatomy import Kind, Layer, layers_of
from vllm_ext_ascend.planning.cache import Cached, caches_of
from vllm_ext_ascend.planning.chips import Device
from vllm_ext_ascend.planning.holding import Held, Holder, check_expert_scheme
from vllm_ext_ascend.planning.int8_cache import cache_dtype
from vllm_ext_ascend.planning.launch import Launch
from vllm_ext_ascend.planning.loader import Loader, choose_loader
from vllm_ext_ascend.planning.options import options_for
from vllm_ext_ascend.planning.stored import Stored
from vllm_ext_ascend.settings import Settings

# The driver, the collectives' buffers and captured graphs take this share, up to these bytes.
_RUNTIME_SHARE, _RUNTIME_BYTES = 1 / 32, 2 * 2**30


@dataclass(frozen=True)
class Stage:
    """One device of a pipeline stage. With no pipeline, it is any device."""

    held: Sequence[Held]
    caches: Sequence[Cached]

    @functools.cached_property
    def weight_bytes(self) -> int:
        return sum(each.bytes for each in self.held)


@dataclass(frozen=True)
class Budget:
    """`memory` is a device's bytes, and `context` the longest request that the launch allows."""

    launch: Launch
    loader: Loader
    stages: Sequence[Stage]
    memory: int
    activations: int
    context: int

    @property
    def weight_bytes(self) -> int:
        return max(stage.weight_bytes for stage in self.stages)

    @property
    def reserve(self) -> int:
        return self.activations + min(int(self.memory * _RUNTIME_SHARE), _RUNTIME_BYTES)

    def room(self, stage: Stage) -> int:
        """Return the bytes for the cache, which are negative if the rest does not fit."""
        taken, fixed = stage.weight_bytes + self.reserve, self.launch.kv_cache_memory_bytes
        if fixed:  # vLLM then ignores its share of the memory.
            return fixed if taken + fixed <= self.memory else self.memory - taken - fixed
        return int(self.memory * self.launch.gpu_memory_utilization) - taken

    def requests(self, tokens: int) -> float:
        """Return how many requests of this length the cache holds."""
        batched = self.launch.max_num_batched_tokens
        return min(
            self.room(stage) / max(sum(c.of_request(tokens, batched) for c in stage.caches), 1)
            for stage in self.stages
        )

    @property
    def longest_request(self) -> int:
        return bisect.bisect(range(1, self.context + 1), False, key=lambda n: self.requests(n) < 1)

    @property
    def fits(self) -> bool:
        """vLLM starts only if the cache holds one request of the longest kind."""
        return self.requests(self.context) >= 1

    @property
    def cache_tokens(self) -> int:
        """As vLLM logs it: in requests of the longest kind, each with its states and windows."""
        return max(int(self.requests(self.context) * self.context), 0)

    @property
    def tightest(self) -> Stage:
        return min(self.stages, key=self.room)


@dataclass(frozen=True)
class Model:
    """A checkpoint on a kind of device, with the `drafter` that has a checkpoint of its own."""

    stored: Stored
    device: Device
    drafter: "Model | None" = None

    @functools.cached_property
    def layers(self) -> list[Layer]:
        return layers_of(self.stored)

    @functools.cached_property
    def _attending(self) -> list[Layer]:
        """Codes in an unknown layout do not show a layer's shape, so ask the dense model."""
        if self.stored.layout or not self.stored.declared:
            return self.layers
        return layers_of(replace(self.stored, declared={}, read_headers=dict))

    def loader(self, launch: Launch) -> Loader:
        key = launch.asked.weights, launch.asked.activations, launch.quantization
        if key not in self._loaders:
            if self.stored.opaque and (launch.asked.weights or launch.quantization == LOADER):
                _ = replace(self.stored, opaque=False).contents  # It names what is not read.
            flag = launch.quantization or (METHOD if self.stored.is_bare_fp8_int4 else None)
            self._loaders[key] = choose_loader(self.stored, self.device, launch.asked, flag)
        return self._loaders[key]

    @functools.cached_property
    def _loaders(self) -> dict[object, Loader]:
        return {}

    def budget(self, launch: Launch, memory: int) -> Budget:
        """It refuses what start-up would, as far as the config and the headers show it."""
        stored, chip, loader = self.stored, self.device.chip, self.loader(launch)
        refusals.check_loader(stored, launch, loader, chip)
        refusals.check_dtype(stored, launch, chip)
        refusals.check_length(stored, launch)
        refusals.check_parallel_sizes(stored, launch)
        if launch.asked.cache:
            drafter = launch.speculative_config.get("method")
            dtype = cache_dtype(stored, chip, launch.kv_cache_dtype, drafter)
            launch = replace(launch, kv_cache_dtype=dtype)
        options = None
        if loader.is_plugin:
            options = options_for(chip, stored.layout, launch.asked)
        layers = [layer for layer in self.layers if _is_loaded(layer, launch, self.drafter)]
        held = [*map(Holder(stored, launch, chip, options).hold, layers)]
        for each in held if options else ():
            if each.layer.kind is Kind.EXPERTS and each.scheme:
                check_expert_scheme(each.layer.parent, each.scheme, chip)
        attending = [layer for layer in self._attending if _is_loaded(layer, launch, self.drafter)]
        stages = _stages(held, [*caches_of(attending, stored, launch, self.device)], stored, launch)
        if self.drafter:
            drafting = self.drafter.budget(_of_drafter(launch), memory).stages[0]
            last = stages.pop()
            stages.append(Stage([*last.held, *drafting.held], [*last.caches, *drafting.caches]))
        context = launch.max_model_len or refusals.longest_context(stored)
        return Budget(
            launch, loader, stages, memory, _activations(held, stored, launch, context), context
        )


def model_of(stored: Stored, device: Device, drafter: Model | None = None) -> Model:
    """What no layout here reads may still be stock's to load, and then counts as it is stored."""
    try:
        _ = stored.contents
    except InputError:
        if choose_loader(stored, device, Settings()).is_plugin:
            raise
        stored = replace(stored, opaque=True)
    return Model(stored, device, drafter)


def _is_loaded(layer: Layer, launch: Launch, drafter: Model | None) -> bool:
    if layer.kind is Kind.HEAD and launch.asked.compact_head:
        return False
    if layer.in_tower:
        return not launch.language_model_only
    return not layer.in_drafter or launch.uses_mtp or (launch.uses_dspark and not drafter)


def _of_drafter(launch: Launch) -> Launch:
    given, asked = launch.speculative_config, launch.asked
    return Launch(
        launch.dtype,
        Settings(weights="int8" if asked.weights or asked.draft_weights else None),
        given.get("quantization"),
        given.get("draft_tensor_parallel_size") or launch.tensor_parallel_size,
        kv_cache_dtype=launch.kv_cache_dtype,
    )


def _stages(
    held: Sequence[Held], caches: Sequence[Cached], stored: Stored, launch: Launch
) -> list[Stage]:
    """As in vLLM, spare layers go to the stages before the last."""
    count = launch.pipeline_parallel_size
    if count == 1:
        return [Stage(held, caches)]
    each, spare = divmod(stored.layers, count)
    ends = [*itertools.accumulate(each + (0 < count - 1 - n <= spare) for n in range(count))]
    tied = not any(part.layer.kind is Kind.HEAD for part in held)

    def lies_in(layer: Layer, stage: int) -> bool:
        if layer.in_drafter or layer.kind is Kind.HEAD:
            return stage == count - 1
        if layer.kind is Kind.TABLE:
            return stage == 0 or (tied and stage == count - 1)
        return layer.number is None or bisect.bisect(ends, layer.number) == stage

    return [
        Stage([h for h in held if lies_in(h.layer, n)], [c for c in caches if lies_in(c.layer, n)])
        for n in range(count)
    ]


def _activations(held: Sequence[Held], stored: Stored, launch: Launch, context: int) -> int:
    """An estimate of a step's peak: the widest layer's inputs and outputs twice, and the logits."""
    tokens = min(launch.max_num_batched_tokens, launch.max_num_seqs * context)
    picks = (
        stored.value(
            "num_experts_per_tok", "num_experts_per_token", "moe_topk", "top_k_experts", "moe_k"
        )
        or 1
    )
    widths = (
        (each.rows + each.columns) * (picks if each.layer.kind is Kind.EXPERTS else 1)
        for each in held
        if each.layer.kind in (Kind.LINEAR, Kind.EXPERTS) and not each.layer.item
    )
    logits = launch.max_num_seqs * (stored.value("vocab_size") or 0) * 4
    return 2 * (tokens * max(widths, default=0) * launch.dtype.itemsize + logits)


def with_context(budget: Budget, tokens: int) -> Budget:
    return replace(budget, launch=replace(budget.launch, max_model_len=tokens), context=tokens)
