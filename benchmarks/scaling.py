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

# Hidden size and layers. The first has many small tensors in one shard, and the second many shards.
MODELS = {"Narrow": (64, 20), "Wide": (1024, 3)}
GROWTH, SHARD = 10, "40MB"


def save(folder: Path, width: int, layers: int) -> None:
    sizes = {"hidden_size": width, "intermediate_size": 2 * width, "num_hidden_layers": layers}
    config = transformers.LlamaConfig(vocab_size=256, num_attention_heads=4, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder, max_shard_size=SHARD)


def cost(source: Path, warm_up: Path) -> tuple[float, int]:
    """Return the seconds, and the most resident bytes above those at the start."""
    with tempfile.TemporaryDirectory() as work:
        quantize(str(warm_up), Path(work) / "warm", scheme="w4a16")
        process, done = psutil.Process(), threading.Event()
        sizes = [process.memory_info().rss]

        def watch() -> None:
            while not done.wait(0.005):
                sizes.append(process.memory_info().rss)

        threading.Thread(target=watch, daemon=True).start()
        start = time.perf_counter()
        quantize(str(source), Path(work) / "out", scheme="w4a16")
        seconds = time.perf_counter() - start
        done.set()
    return seconds, max(sizes) - sizes[0]


def measure(work: Path) -> Iterator[list[object]]:
    save(warm_up := work / "warm", 64, 1)
    for name, (width, fewest) in MODELS.items():
        for layers in (fewest, GROWTH * fewest):
            save(source := work / f"{name}-{layers}", width, layers)
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
                seconds, memory = fresh.submit(cost, source, warm_up).result()
            stored = sum(path.stat().st_size for path in source.glob("*.safetensors"))
            yield [name, layers, f"{stored / 2**20:.0f}", f"{seconds:.2f}", f"{memory / 2**20:.0f}"]


if __name__ == "__main__":
    print(f"`quantize --scheme w4a16`, shards of {SHARD}. {describe(torch.device('cpu'))}\n")
    with tempfile.TemporaryDirectory() as folder:
        print_table(
            ["Model", "Layers", "MiB", "Seconds", "Added memory, MiB"], measure(Path(folder))
        )
