"""KL from SmolLM2-135M of each way to round it, against llm-compressor's GPTQ on the same tokens.

All weights are decoded into one float32 Transformers model, so that only the rounding differs.
"""

import argparse
import json
import subprocess
import tempfile
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file

from benchmarks.timing import describe, print_table
from vllm_ext_ascend.chat import Chat
from vllm_ext_ascend.corpora.corpus import Corpus
from vllm_ext_ascend.quantizer.comparison import Distance
from vllm_ext_ascend.quantizer.convert import quantize
from vllm_ext_ascend.quantizer.recipe import Calibration
from vllm_ext_ascend.quantizer.windows import CHAT_MESSAGES, WINDOW, first_windows, spread_windows
from vllm_ext_ascend.weights.scheme import FP8, Scheme
from vllm_ext_ascend.weights.weight import QuantizedWeight

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CALIBRATION_TOKENS, TEST_TOKENS = 24 * WINDOW, 4 * WINDOW
Weights = Mapping[str, torch.Tensor]


def decoded(folder: Path) -> Weights:
    stored, weights = load_file(folder / "model.safetensors"), {}
    for name in (name.removesuffix("_scale") for name in stored if name.endswith("_scale")):
        packed, scales = stored.get(f"{name}_packed"), stored[f"{name}_scale"]
        codes = (
            stored[name].view(torch.uint8) if packed is None else packed.view(torch.uint8) ^ 0x88
        )
        if packed is None and stored[name].is_floating_point():
            weight = QuantizedWeight(FP8, codes, scales.reshape(-1, 1))
        else:
            weight = QuantizedWeight(
                Scheme(4, 2 * codes.shape[1] // scales.shape[1]), codes, scales
            )
        weights[name] = weight.dequantize()
    return weights


def ours(work: Path, text: Path | None, **options: Any) -> Weights:
    calibration = Calibration(Corpus([text]), CALIBRATION_TOKENS) if text else None
    folder = Path(tempfile.mkdtemp(dir=work)) / "model"
    quantize(MODEL, folder, calibration=calibration, **options)
    return decoded(folder)


def peer(work: Path, python: Path, observer: str) -> Weights:
    script, output = Path(__file__).with_name("peer_gptq.py"), work / "peer.pt"
    command = [python, "-P", script, MODEL, work / "windows.json", observer, output]
    subprocess.run(list(map(str, command)), check=True, stdout=subprocess.DEVNULL)
    return torch.load(output, map_location="cpu")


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


@torch.no_grad()
def measure(arguments: argparse.Namespace, work: Path, kl: dict[str, float]) -> Iterator[list[str]]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    text = arguments.calibration
    marks = Chat.of_template(tokenizer).marks(CHAT_MESSAGES)
    windows = spread_windows(Corpus([text]), tokenizer, CALIBRATION_TOKENS, marks=marks)
    (work / "windows.json").write_text(json.dumps(windows))
    tests = [test_windows(path, tokenizer) for path in arguments.tests]

    def logits(window: list[int]) -> torch.Tensor:
        return model(torch.tensor([window]), use_cache=False).logits[0]

    original = [list(map(logits, test)) for test in tests]
    dense = {name: tensor.clone() for name, tensor in model.named_parameters()}
    w4a16 = {"scheme": "w4a16", "group_size": 64}
    methods = {
        "w4a16": lambda: ours(work, None, **w4a16),
        "w4a16, calibrated": lambda: ours(work, text, **w4a16),
        "llm-compressor": lambda: peer(work, arguments.peer, "default"),
        "llm-compressor, MSE observer": lambda: peer(work, arguments.peer, "mse"),
        "fp8_int4": lambda: ours(work, None),
        "fp8_int4, calibrated": lambda: ours(work, text),
    }
    for name, method in methods.items():
        if name.startswith("llm-compressor") and not arguments.peer:
            continue
        start = time.perf_counter()
        weights = dense | dict(method())
        seconds = time.perf_counter() - start
        model.load_state_dict(weights, strict=False)
        distances = [Distance() for _ in tests]
        for distance, test, expected in zip(distances, tests, original, strict=True):
            for window, right in zip(test, expected, strict=True):
                distance.add(window, right, logits(window))
        kl[name] = distances[0].kl / distances[0].positions
        cells = [f"{d.kl / d.positions:.3f} ({d.same_top1 / d.positions:.0%})" for d in distances]
        yield [name, *cells, f"{seconds:.0f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("calibration", type=Path, help="WikiText-2's validation text")
    parser.add_argument("tests", type=Path, nargs="+", help="its test text, then other kinds")
    parser.add_argument("--peer", type=Path, help="a Python that has llmcompressor")
    arguments = parser.parse_args()
    print(f"\n{MODEL}: KL in nats (same top-1). {describe(torch.device('cpu'))}\n")
    kl: dict[str, float] = {}
    with tempfile.TemporaryDirectory() as work:
        header = ["Method", *(path.name for path in arguments.tests), "Seconds"]
        print_table(header, measure(arguments, Path(work), kl))
    for name, rival, target in (
        ("w4a16, calibrated", None, 0.12),
        ("w4a16, calibrated", "llm-compressor", 0.6),
        ("fp8_int4, calibrated", "fp8_int4", 0.75),
    ):
        if rival is None or rival in kl:
            value = kl[name] / kl[rival] if rival else kl[name]
            outcome = "met" if value <= target else "MISSED"
            print(f"{name}{f' / {rival}' * bool(rival)}: {value:.3f}; at most {target}, {outcome}")


if __name__ == "__main__":
    main()
