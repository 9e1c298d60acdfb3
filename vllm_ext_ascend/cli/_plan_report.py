"""What `plan` says: one object, and the same as text."""

import contextlib
import json
import re
import shlex
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from vllm_ext_ascend import settings
from vllm_ext_ascend.cli import _vllm_options as vllm_options
from vllm_ext_ascend.errors import InputError
from vllm_ext_ascend.kernels.selection import expected_kernel
from vllm_ext_ascend.planning.anatomy import Kind
from vllm_ext_ascend.planning.budget import Budget
from vllm_ext_ascend.planning.chips import ASCEND, CHIPS
from vllm_ext_ascend.planning.holding import Held
from vllm_ext_ascend.planning.launch import Launch
from vllm_ext_ascend.planning.room import readable
from vllm_ext_ascend.planning.search import MOST_DEVICES, Search

_FLAGS = (
    *("tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size"),
    *("enable_expert_parallel", "mm_encoder_tp_mode", "max_model_len"),
)
# The KL divergences of docs/int8.md, docs/cache.md and docs/choosing.md, in nats a token.
_COSTS = {
    "cache": "nearly lossless: a KL of 0.001 to 0.008 on small models",
    "int8": "nearly lossless: a KL of 0.001 to 0.024 on small models",
    "int4": "a clear loss: a KL of 0.10 to 0.21 on a small mixture of experts",
    "quantize": "a clear loss in the layers that get 4 bits: a KL of up to 0.1 on small models",
}
_INT4_SHARE = 0.27  # Of a 16-bit layer's bytes, with its scales.


@dataclass(frozen=True)
class Line:
    """The user's `options`, which make the `launch` that other ones are told from."""

    model: str
    options: Sequence[str]
    launch: Launch
    chip: str

    def __call__(self, launch: Launch) -> str:
        options = [*self.options]
        for name in _FLAGS:
            if (value := getattr(launch, name)) != getattr(self.launch, name):
                options += [f"--{name.replace('_', '-')}", *([] if value is True else [str(value)])]
        if self.chip == "310P" and not vllm_options.parse(options).dtype:
            options += ["--dtype", "float16"]
        if launch.speculative_config != self.launch.speculative_config:
            options += [vllm_options.SPECULATIVE, json.dumps(launch.speculative_config)]
        if launch.asked != self.launch.asked:
            asked = launch.asked.model_dump(mode="json", exclude_defaults=True)
            options = vllm_options.with_keys(options, vllm_options.OVERRIDES, {settings.KEY: asked})
        nodes = -(-launch.devices // CHIPS[self.chip].per_node)
        if nodes > 1 and self.chip != "cpu" and not vllm_options.spans_nodes(options):
            options += ["--nnodes", str(nodes), "--node-rank", "0", "--master-addr", "FIRST_NODE"]
        return shlex.join(
            ["vllm-ext-ascend", "serve", self.model, *vllm_options.hide_keys(options)]
        )


def summary(search: Search, launch: Launch, devices: int, line: Line) -> dict[str, Any]:
    budget, chip = search.best(launch, devices), line.chip
    caches, final = budget.tightest.caches, budget.launch
    least = None if budget.fits else search.least(launch)
    host = "vllm-ascend" if chip in ASCEND else "vLLM"
    return {
        "model": line.model,
        "chip": chip,
        "devices": devices,
        "memory_bytes": search.memory,
        "fits": budget.fits,
        "read_from": "headers" if search.model.stored.headers else "config",
        "loader": "vllm-ext-ascend" if budget.loader.is_plugin else host,
        "loader_reason": budget.loader.reason,
        "layers": _layers(budget, chip, host),
        "weight_bytes_per_device": budget.weight_bytes,
        "host_bytes_per_device": max(sum(h.host_bytes for h in s.held) for s in budget.stages),
        "reserve_bytes_per_device": budget.reserve,
        "cache_bytes_per_device": max(budget.room(budget.tightest), 0),
        "cache_bytes_per_token": sum(each.per_token for each in caches),
        "state_bytes_per_request": sum(each.per_request for each in caches),
        "attention": sorted({each.kind for each in caches}),
        "cache_tokens": budget.cache_tokens if caches else None,
        "max_model_len": budget.context,
        "devices_used": final.devices,
        "tensor_parallel_size": final.tensor_parallel_size,
        "pipeline_parallel_size": final.pipeline_parallel_size,
        "valid_tensor_parallel_sizes": {
            size: [*_needed(launch, each.launch)]
            for size, each in search.tensor_sizes(launch).items()
        },
        "mtp": final.uses_mtp,
        "command": line(final) if budget.fits else None,
        "least_devices": least and least.launch.devices,
        "least_devices_command": least and line(least.launch),
        "remedies": [] if budget.fits else [*_remedies(search, budget, launch, devices, line)],
    }


def _needed(given: Launch, valid: Launch) -> Iterator[str]:
    if valid.enable_expert_parallel != given.enable_expert_parallel:
        yield "--enable-expert-parallel"
    if valid.mm_encoder_tp_mode != given.mm_encoder_tp_mode:
        yield "--mm-encoder-tp-mode data"


def _layers(budget: Budget, chip: str, host: str) -> list[dict[str, Any]]:
    sizes: dict[tuple[str, str, str], int] = defaultdict(int)
    kernels: dict[object, str] = {}
    fullest = max(budget.stages, key=lambda stage: stage.weight_bytes).held
    for held in fullest:
        layer, kernel = held.layer, host
        name = re.sub(r"^.*?\.\d+\.", "", layer.name)
        if layer.in_drafter or layer.in_tower:
            name = "the drafter" if layer.in_drafter else "the vision or audio tower"
        if layer.kind is Kind.OTHER:
            name = "norms, routers and biases"
        if budget.loader.is_plugin and held.scheme:
            key = held.scheme, held.rows, held.columns, layer.kind
            kernel = kernels[key] = kernels.get(key) or _kernel(held, fullest, budget.launch, chip)
        sizes[name, _scheme(held, budget.launch), kernel] += held.bytes
    return [
        {"name": name, "scheme": scheme, "kernel": kernel, "bytes_per_device": size}
        for (name, scheme, kernel), size in sorted(sizes.items(), key=lambda item: -item[1])
    ]


def _scheme(held: Held, launch: Launch) -> str:
    if held.layer.item and not held.scheme and held.layer.kind is not Kind.OTHER:
        return "as stored"
    return str(held.scheme or launch.dtype).removeprefix("torch.")


def _kernel(held: Held, stage: Sequence[Held], launch: Launch, chip: str) -> str:
    if held.layer.kind in (Kind.TABLE, Kind.NGRAMS):
        return "a lookup of rows"
    experts = held.layer.kind is Kind.EXPERTS
    others = [each for each in stage if experts and each.layer.parent == held.layer.parent]
    matrices = [(each.scheme, each.rows, each.columns) for each in (held, *others) if each.scheme]
    found = expected_kernel(chip, launch.dtype, *matrices, experts=experts)
    if found is None:
        raise InputError(
            f"no kernel of the {chip} takes {held.layer.name} in {held.scheme}; "
            f"{settings.ASK_FOR_INT8}"
        )
    return found


def _remedies(
    search: Search, short: Budget, launch: Launch, devices: int, line: Line
) -> Iterator[dict[str, Any]]:
    """Yield each way to fit on the devices that there are, the most accurate first."""
    if "max_model_len" in search.fixed and short.longest_request:
        shorter = replace(short.launch, max_model_len=short.longest_request)
        setting = f"--max-model-len {short.longest_request}"
        yield {"setting": setting, "cost": "no loss", "command": line(shorter)}
    for key, value in (("cache", "int8"), ("weights", "int8"), ("weights", "int4")):
        with contextlib.suppress(InputError):
            changed = replace(launch, asked=launch.asked.model_copy(update={key: value}))
            budget, cached = search.best(changed, devices), key == "cache"
            if budget.fits and (cached or budget.weight_bytes < short.weight_bytes):
                setting, cost = f'"{key}": "{value}"', _COSTS[key if cached else value]
                yield {"setting": setting, "cost": cost, "command": line(budget.launch)}
    if size := _size_that_fits(search, short, line.chip):
        command = ["vllm-ext-ascend", "quantize", line.model, "-o", "DIR", "--chip", line.chip]
        command += ["--max-size", readable(size).replace(" ", "")]
        yield {"setting": "quantize", "cost": _COSTS["quantize"], "command": shlex.join(command)}


def _size_that_fits(search: Search, short: Budget, chip: str) -> int | None:
    """Return a size for `quantize` that leaves a tenth of each device to the cache."""
    held, stored = short.tightest.held, search.model.stored
    if "w4a8" not in CHIPS[chip].fast or (stored.declared and not stored.layout):
        return None
    if any(not module.scheme.floating for module in stored.contents.modules.values()):
        return None  # It starts only from floats.
    free = [each for each in held if each.layer.kind in (Kind.LINEAR, Kind.EXPERTS)]
    least = short.tightest.weight_bytes - sum(each.bytes for each in free)
    least += int(2 * _INT4_SHARE * sum(each.weights for each in free))
    most = short.tightest.weight_bytes + short.room(short.tightest) - search.memory // 10
    # What every rank repeats is in the file only once.
    whole = sum(2 * layer.count * layer.rows * layer.columns for layer in search.model.layers)
    return int(most * whole / sum(2 * each.weights for each in held)) if least < most else None


def lines(plan: dict[str, Any]) -> Iterator[str]:
    verdict = "fits" if plan["fits"] else "does not fit"
    machine = f"{plan['devices']} × {plan['chip']} of {readable(plan['memory_bytes'])}"
    yield f"{plan['model']} {verdict} on {machine}."
    if plan["read_from"] == "config":
        yield "No tensors' headers could be read, so this rests on the config alone."
    reason = f", since {plan['loader_reason']}" if plan["loader_reason"] else ""
    yield f"It is loaded by {plan['loader']}{reason}.\n"
    yield from _table(
        ("Layer", "Held as", "Kernel", "On a device"),
        *(
            (each["name"], each["scheme"], each["kernel"], readable(each["bytes_per_device"]))
            for each in plan["layers"]
        ),
    )
    yield ""
    yield from _table(*_figures(plan))
    if plan["fits"]:
        yield from ("", plan["command"])
        return
    yield ""
    if plan["least_devices"]:
        yield f"As it is, it needs at least {plan['least_devices']} devices:"
        yield f"  {plan['least_devices_command']}"
    else:
        yield f"As it is, it fits on no number of these devices up to {MOST_DEVICES}."
    for remedy in plan["remedies"]:
        how = "after quantize" if remedy["setting"] == "quantize" else f"with {remedy['setting']}"
        yield f"It fits on {plan['devices']} {how} ({remedy['cost']}):"
        yield f"  {remedy['command']}"


def _figures(plan: dict[str, Any]) -> Iterator[tuple[str, str]]:
    stages = plan["pipeline_parallel_size"]
    used = f"{plan['devices_used']}: tensor parallel {plan['tensor_parallel_size']}"
    yield "Devices used", used + f", pipeline parallel {stages}" * (stages > 1)
    yield "Weights", f"{readable(plan['weight_bytes_per_device'])} on each device"
    if host := plan["host_bytes_per_device"]:
        yield "N-gram table", f"{readable(host)} of the host's memory for each device"
    yield "Reserve", f"{readable(plan['reserve_bytes_per_device'])} for activations and graphs"
    room = readable(plan["cache_bytes_per_device"])
    if plan["cache_tokens"] is None:
        yield "KV cache", f"{room}; this kind of attention is not known here"
    else:
        tokens = f"{plan['cache_tokens']:,} tokens in requests of {plan['max_model_len']:,}"
        yield "KV cache", f"{room}, for {tokens}"
        sizes = f"{plan['cache_bytes_per_token']:,} bytes a token"
        if state := plan["state_bytes_per_request"]:
            sizes += f" and {readable(state)} a request"
        yield "Attention", f"{' and '.join(plan['attention'])}: {sizes} on each device"
    sizes = ", ".join(
        f"{size} with {' and '.join(flags)}" if flags else str(size)
        for size, flags in plan["valid_tensor_parallel_sizes"].items()
    )
    yield "Valid tensor parallel sizes", sizes


def _table(*rows: Sequence[str]) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        yield "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip()
