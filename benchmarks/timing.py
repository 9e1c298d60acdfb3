"""Time rivals in turns, so that a busy machine slows them alike."""

import platform
import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

import torch


def default_device() -> torch.device:
    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


def describe(device: torch.device) -> str:
    if device.type != "cpu":
        return f"{torch.get_device_module(device).get_device_name()}, torch {torch.__version__}"
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.partition(": ")[2] for line in lines if line.startswith("model name")]
    return (
        f"{names[0] if names else platform.machine()} ({torch.backends.cpu.get_cpu_capability()}), "
        f"{torch.get_num_threads()} threads, torch {torch.__version__}"
    )


def race(
    rivals: Mapping[str, Callable[[], object]],
    device: torch.device,
    rounds: int = 7,
    turn_seconds: float = 0.1,
    rest_seconds: float = 0,
) -> dict[str, float]:
    """Return each rival's seconds a call: the median of its turns, after one to warm up."""

    def turn(call: Callable[[], object], count: int) -> float:
        time.sleep(rest_seconds)
        torch.get_device_module(device).synchronize()
        start = time.perf_counter()
        for _ in range(count):
            call()
        torch.get_device_module(device).synchronize()
        return (time.perf_counter() - start) / count

    counts = {}
    for name, call in rivals.items():
        call()
        counts[name] = max(1, round(turn_seconds / turn(call, 1))) if turn_seconds else 1
    turns = [
        {name: turn(call, counts[name]) for name, call in rivals.items()} for _ in range(rounds)
    ]
    return {name: statistics.median(times[name] for times in turns) for name in rivals}


def verdict(ratio: float, target: float) -> str:
    return f"{target:.3g}×, {'met' if ratio >= target else 'MISSED'}"


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print Markdown, a row as soon as it is measured."""
    print("| " + " | ".join(header) + " |\n" + "|---" * len(header) + "|", flush=True)
    for row in rows:
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
    print()
