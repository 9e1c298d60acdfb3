"""KL from a real model of each way to quantize it, beside the rivals on the same calibration text.

All weights are decoded into one float32 Transformers model, so that only the rounding differs.
Where a scheme has int8 inputs, they are rotated and rounded as its kernels do.
"""

import argparse
import functools
import json
import resource
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from benchmarks.checkpoints import FOLDER, MODELS
from benchmarks.timing import describe, print_table
from vllm_ext_ascend.corpora.corpus import Corpus
from vllm_ext_ascend.files import hub
from vllm_ext_ascend.files.shards import Checkpoint
from vllm_ext_ascend.quantizer.calibration import calibration_text
from vllm_ext_ascend.quantizer.comparison import Distance
from vllm_ext_ascend.quantizer.convert import quantize
from vllm_ext_ascend.quantizer.recipe import Calibration, byte_count
from vllm_ext_ascend.quantizer.skeleton import Skeleton
from vllm_ext_ascend.quantizer.source import Source
from vllm_ext_ascend.quantizer.windows import WINDOW, first_windows
from vllm_ext_ascend.weights import conversion
from vllm_ext_ascend.weights.layouts import layout_of
from vllm_ext_ascend.weights.rotation import counter_rotate, rotate
from vllm_ext_ascend.weights.scheme import Inputs, Scheme

SMALLEST = "smollm2-135m"
NAMES = {SMALLEST: "HuggingFaceTB/SmolLM2-135M-Instruct", **MODELS}
TEST_TOKENS, CPU = 4 * WINDOW, torch.device("cpu")
# The options of `quantize`. A name that ends in `-plain` is not calibrated.
METHODS: dict[str, dict[str, Any]] = {
    "w8a16": {"scheme": "w8a16"},
    "w8a8": {"scheme": "w8a8"},
    "w4a16": {"scheme": "w4a16", "group_size": 64},
    "w4a8": {"scheme": "w4a8"},
    "fp8_int4": {"scheme": "fp8_int4"},
    "110MiB": {"scheme": "w4a16", "max_size": byte_count("110MiB")},
    "107MiB": {"scheme": "w4a16", "max_size": byte_count("107MiB")},
}
RIVALS = ("llm-compressor", "auto-round")
# The most KL on each of the four texts, in the order of the manual's command.
TARGETS = {
    (SMALLEST, "w4a16"): (0.12, 0.14, 0.12, 0.25),
    (SMALLEST, "w4a8"): (0.11, 0.14, 0.12, 0.27),
    ("smollm2-1.7b", "w8a8"): (0.05,),
    ("granite", "w4a8"): (0.12,),
}
Texts = list[list[list[int]]]


def decoded(folder: Path) -> Iterator[tuple[str, torch.Tensor, Scheme | None]]:
    """Yield each of a checkpoint's tensors as if it were dense, with its scheme if it has one."""
    checkpoint = Checkpoint(str(folder))
    layout, headers = layout_of(checkpoint.config["quantization_config"]), checkpoint.headers()
    for name, module in layout.read(headers).items():
        leaves = {leaf: checkpoint.read(f"{name}.{leaf}") for leaf in module.leaves}
        for leaf, tensor in leaves.items():
            leaves[leaf] = layout.convert(module, leaf, tensor)
            del headers[f"{name}.{leaf}"]
        yield f"{name}.weight", conversion.decoded(module, leaves), module.scheme
    yield from ((name, tensor, None) for name, tensor in checkpoint.read_many(headers))


class RoundedInputs(TorchFunctionMode):
    """`rotations` has the address of each weight whose inputs are int8, with one scale a token."""

    def __init__(self) -> None:
        super().__init__()
        self.rotations: dict[int, int | None] = {}

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is functional.linear and (address := args[1].data_ptr()) in self.rotations:
            block = self.rotations[address]
            x = rotate(args[0], block) if block else args[0]
            steps = x.abs().amax(-1, keepdim=True).clamp(1e-30) / 127
            x = (x / steps).round() * steps
            args = counter_rotate(x, block) if block else x, *args[1:]
        return function(*args, **kwargs or {})


@torch.no_grad()
def logits(source: Source, folder: Path | None, texts: Texts) -> Iterator[torch.Tensor]:
    """Yield each window's, for the original or for the checkpoint in `folder`."""
    skeleton, rounding = Skeleton(source, CPU), RoundedInputs()
    skeleton.dtype = torch.float32
    matrices = skeleton.load_shared(head=True)
    for number in range(len(skeleton.layers)):
        matrices |= skeleton.load_layer(number)
    weights = {f"{matrix.module}.weight": held.weight for matrix, held in matrices.items()}
    state = skeleton.model.state_dict()
    for name, tensor, scheme in decoded(folder) if folder else ():
        weight = weights[name] if name in weights else state[skeleton.family.locate(name)[0]]
        weight.copy_(tensor)
        if scheme and scheme.inputs is Inputs.INT8:
            rounding.rotations[weight.data_ptr()] = scheme.rotation
    for window in (window for text in texts for window in text):
        with rounding:
            result = skeleton.model(torch.tensor([window]), use_cache=False).logits[0]
        yield result
    skeleton.model.to("meta")


def test_windows(path: Path, tokenizer: Any) -> list[list[int]]:
    """Conversations are put into the chat template, as a server would."""
    if path.suffix != ".jsonl":
        return first_windows(Corpus([path]), tokenizer, TEST_TOKENS)
    windows: list[list[int]] = []
    for line in path.read_text().splitlines():
        if room := min(TEST_TOKENS - sum(map(len, windows)), WINDOW):
            windows.append(
                tokenizer.apply_chat_template(json.loads(line)["messages"]).input_ids[:room]
            )
    return windows


def cpu_seconds() -> float:
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


class Bench:
    """Calibration text and the original's logits are kept in `cache` between runs."""

    def __init__(self, arguments: argparse.Namespace, work: Path) -> None:
        self.arguments, self.work, self.source = arguments, work, Source(NAMES[arguments.model])
        self.cache = arguments.cache / arguments.model
        self.cache.mkdir(parents=True, exist_ok=True)
        tokenizer = hub.load_tokenizer(self.source.folder)
        self.texts = [test_windows(path, tokenizer) for path in arguments.tests]

    def calibration(self, scheme: str) -> tuple[list[list[int]], float]:
        """Return the text, and the CPU seconds that it once took."""
        path, tokens = self.arguments.corpus, self.arguments.tokens
        asked = Calibration(path and Corpus([path]), tokens, "cpu")
        file = self.cache / f"{path.stem if path else 'own'}-{asked.tokens_for(scheme)}.json"
        if not file.exists():
            start, windows = cpu_seconds(), calibration_text(self.source, asked, scheme)
            file.write_text(json.dumps([windows, cpu_seconds() - start]))
        return json.loads(file.read_text())

    @functools.cached_property
    def original(self) -> list[Path]:
        names = (str(hash(tuple(window))) for text in self.texts for window in text)
        paths = [self.cache / f"logits{name}.pt" for name in names]
        if not all(path.exists() for path in paths):
            for tensor, path in zip(logits(self.source, None, self.texts), paths, strict=True):
                torch.save(tensor, path)
        return paths

    def ours(self, method: str) -> tuple[Iterator[torch.Tensor], int, float, float]:
        """Return the logits, the bytes, and the CPU seconds for the text and for the rest."""
        options, folder = METHODS[method.removesuffix("-plain")], self.work / method
        windows, writing = ([], 0.0) if "plain" in method else self.calibration(options["scheme"])
        calibration = Calibration(device="cpu", windows=windows) if windows else None
        start = cpu_seconds()
        report = quantize(self.source.model, folder, calibration=calibration, **options)
        seconds = cpu_seconds() - start
        print(method, *report.lines(), sep="\n", flush=True)
        return logits(self.source, folder, self.texts), report.bytes_after, writing, seconds

    def rival(self, method: str) -> tuple[Iterator[torch.Tensor], int, float, float]:
        windows, writing = self.calibration("w4a16")
        tests = [window for text in self.texts for window in text]
        job = {"model": str(self.source.folder), "calibration": windows, "tests": tests}
        (self.work / "job.json").write_text(json.dumps(job))
        script = Path(__file__).with_name("rivals.py")
        subprocess.run(
            [self.arguments.peer, "-P", script, self.work, *method.split(":")], check=True
        )
        size, seconds = json.loads((self.work / "cost.json").read_text())
        return (
            (torch.load(self.work / f"{n}.pt") for n in range(len(tests))),
            size,
            writing,
            seconds,
        )

    def row(self, method: str) -> list[str]:
        original = iter(self.original)
        results, size, *seconds = (self.rival if method.startswith(RIVALS) else self.ours)(method)
        divergences = []
        for text in self.texts:
            distance = Distance()
            for window in text:
                distance.add(window, torch.load(next(original)), next(results))
            divergences.append(distance.kl / distance.positions)
        limits = TARGETS.get((self.arguments.model, method), ())
        met = all(value <= limit for value, limit in zip(divergences, limits, strict=False))
        verdict = f"{', '.join(map(str, limits))}: {'met' if met else 'MISSED'}" if limits else ""
        figures = (f"{kl:.4f}" for kl in (*divergences, sum(divergences) / len(divergences)))
        row = [method, f"{size / 2**20:.1f}", *figures, *(f"{s:.0f}" for s in seconds), verdict]
        print(*row, sep=" | ", flush=True)
        return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tests", type=Path, nargs="+", help="WikiText-2's test text, then others")
    parser.add_argument("--model", choices=NAMES, default=SMALLEST)
    parser.add_argument(
        "--methods",
        nargs="+",
        default=["w4a16", "w4a8", "110MiB", "fp8_int4-plain"],
        help=f"of {', '.join(METHODS)}, each perhaps with -plain, and those of rivals.py",
    )
    parser.add_argument("--corpus", type=Path, help="to calibrate on; by default the model's own")
    parser.add_argument("--tokens", type=int, help="to calibrate on; by default as `quantize` does")
    parser.add_argument("--peer", type=Path, help="a Python that has llmcompressor and auto-round")
    parser.add_argument("--cache", type=Path, default=FOLDER / "calibration")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as work:
        rows = list(map(Bench(arguments, Path(work)).row, arguments.methods))
    print(f"\n{NAMES[arguments.model]}: KL in nats. {describe(CPU)}\n")
    header = ["Method", "MiB", *(path.name for path in arguments.tests), "Mean"]
    print_table([*header, "Text, CPU seconds", "The rest, CPU seconds", "At most"], rows)


if __name__ == "__main__":
    main()
