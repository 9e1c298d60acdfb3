"""The KL divergence of the models that `served` races against llama.cpp, from the original.

Transformers runs the original in float32. Ours is the same model with this plugin's kernels, on
BF16 inputs, in its linear layers.
"""

import argparse
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
import transformers
from safetensors.torch import load_file

from benchmarks.checkpoints import original, quantized
from benchmarks.results import Result, table
from benchmarks.served import LLAMA, absent_rivals, llama
from benchmarks.timing import describe
from vllm_ext_ascend import kernels
from vllm_ext_ascend.corpora.corpus import Corpus
from vllm_ext_ascend.quantizer.comparison import Distance
from vllm_ext_ascend.quantizer.windows import drawn_windows
from vllm_ext_ascend.weights.packing import codes_of_words
from vllm_ext_ascend.weights.scheme import Inputs, Scheme
from vllm_ext_ascend.weights.weight import QuantizedWeight

MODEL, FORMAT, SCHEME = "smollm2-1.7b", "w4a16-g32", Scheme(4, 32)
TOKENS, WINDOW, LIMIT = 1024, 256, 0.005
PROSE = Path(__file__).parent.parent / "LICENSE"
CPU = torch.device("cpu")


class KernelLinear(torch.nn.Module):
    def __init__(self, weight: QuantizedWeight) -> None:
        super().__init__()
        self.kernel = kernels.select(kernels.Matmul.of(weight, torch.bfloat16), CPU)
        self.operands = self.kernel.prepare(weight)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return kernels.matmul(self.kernel, x.bfloat16(), self.operands).float()


def use_kernels(model: torch.nn.Module, inputs: Inputs) -> None:
    for shard in quantized(MODEL, FORMAT).glob("*.safetensors"):
        tensors = load_file(shard)
        for name, words in tensors.items():
            if (module := name.removesuffix(".weight_packed")) != name:
                stored = codes_of_words(words, SCHEME.bits), tensors[f"{module}.weight_scale"]
                weight = QuantizedWeight(replace(SCHEME, inputs=inputs), *stored)
                model.set_submodule(module, KernelLinear(weight))


def llama_logits(windows: list[list[int]]) -> Iterator[torch.Tensor]:
    with llama(MODEL) as ask, tempfile.TemporaryDirectory() as folder:
        for window in windows:
            ask([window], path := f"{folder}/logits.npy")
            yield torch.from_numpy(np.load(path))


@torch.inference_mode()
def results(corpus: Path = PROSE) -> Iterator[Result]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(original(MODEL))
    windows = drawn_windows(Corpus([corpus]), tokenizer, TOKENS, WINDOW)
    model = transformers.AutoModelForCausalLM.from_pretrained(original(MODEL), dtype=torch.float32)

    def logits() -> Iterator[torch.Tensor]:
        return (model(torch.tensor([window])).logits[0] for window in windows)

    def divergence(others: Iterator[torch.Tensor]) -> float:
        distance = Distance()
        for each in zip(windows, expected, others, strict=True):
            distance.add(*each)
        return distance.kl / distance.positions

    expected, ours = list(logits()), {}
    for inputs in (Inputs.FLOAT, Inputs.INT8_IF_FASTER):
        use_kernels(model, inputs)
        ours[inputs] = divergence(logits())
    head = f"{MODEL} {FORMAT}, int8 activations", f"{TOKENS:,} tokens"
    exact, rounded = ours.values()
    yield Result(*head, "BF16 activations", "KL", rounded, exact, limit=LIMIT)
    if LLAMA not in absent_rivals():
        yield Result(*head, LLAMA, "KL", rounded, divergence(llama_logits(windows)), limit=0)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", nargs="?", type=Path, default=PROSE)
    print(describe(CPU), table(results(parser.parse_args().corpus)), sep="\n\n")
