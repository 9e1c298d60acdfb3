"""How the time and the memory of `quantize` grow with the number of layers."""

import multiprocessing
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import psutil
import torch
import transformers

from benchmarks.timing import describe, print_table
from vllm_ext_ascend.quantizer.convert import quantize
from vllm_ext_ascend.quantizer.recipe import Calibration

# Hidden size and layers. The first has many small tensors in one shard, and the second many shards.
MODELS = {"Narrow": (64, 20), "Wide": (1024, 3), "Medium": (512, 4)}
GROWTH, SHARD = 10, "40MB"
PLAIN, BUDGET = "w4a16, not calibrated", "w4a8, within a size"
RUNS = (("Narrow", PLAIN), ("Wide", PLAIN), ("Medium", BUDGET))
TEXT = [[(7 * window + place**2) % 256 for place in range(128)] for window in range(4)]


def save(folder: Path, width: int, layers: int) -> None:
    sizes = {"hidden_size": width, "intermediate_size": 2 * width, "num_hidden_layers": layers}
    config = transformers.LlamaConfig(vocab_size=256, num_attention_heads=4, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder, max_shard_size=SHARD)


def convert(source: Path, output: Path, way: str) -> None:
    """A budget measures sensitivity and calibrates. Its text stands for a corpus."""
    if way == PLAIN:
        quantize(str(source), output, scheme="w4a16")
    else:
        size, calibration = stored(source) * 2 // 5, Calibration(windows=TEXT, device="cpu")
        quantize(str(source), output, scheme="w4a8", max_size=size, calibration=calibration)


def stored(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.glob("*.safetensors"))


def cost(source: Path, warm_up: Path, way: str) -> tuple[float, int]:
    """Return the CPU seconds, and the most resident bytes above those at the start."""
    with tempfile.TemporaryDirectory() as work:
        convert(warm_up, Path(work) / "warm", way)
        process, done = psutil.Process(), threading.Event()
        sizes = [process.memory_info().rss]

        def watch() -> None:
            while not done.wait(0.01):
                sizes.append(process.memory_info().rss)

        threading.Thread(target=watch, daemon=True).start()
        start = time.process_time()
        convert(source, Path(work) / "out", way)
        seconds = time.process_time() - start
        done.set()
    return seconds, max(sizes) - sizes[0]


def measure(work: Path) -> Iterator[list[object]]:
    save(warm_up := work / "warm", 64, 1)
    for name, way in RUNS:
        width, fewest = MODELS[name]
        for layers in (fewest, GROWTH * fewest):
            save(source := work / f"{name}-{layers}", width, layers)
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
                seconds, memory = fresh.submit(cost, source, warm_up, way).result()
            figures = f"{stored(source) / 2**20:.0f}", f"{seconds:.2f}", f"{memory / 2**20:.0f}"
            yield [way, name, layers, *figures]


if __name__ == "__main__":
    print(f"`quantize`, on shards of {SHARD}. {describe(torch.device('cpu'))}\n")
    with tempfile.TemporaryDirectory() as folder:
        print_table(
            ["Scheme", "Model", "Layers", "MiB", "CPU seconds", "Added memory, MiB"],
            measure(Path(folder)),
        )
