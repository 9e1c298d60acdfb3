"""What rounding `fp8_int4` again to int8 adds to its error, on real weights. It needs no NPU."""

import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch
import transformers
from torch.nn import functional

from benchmarks.timing import print_table
from vllm_ext_ascend.files.shards import Checkpoint
from vllm_ext_ascend.layers.options import VARIABLE
from vllm_ext_ascend.quantizer.convert import quantize
from vllm_ext_ascend.weights.conversion import converted
from vllm_ext_ascend.weights.fp8_int4 import INT4, Fp8Int4
from vllm_ext_ascend.weights.scheme import FP8, INT8
from vllm_ext_ascend.weights.weight import QuantizedWeight

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
PROSE = Path(__file__).parent.parent / "LICENSE"
# Each step rounds one more scheme than the step before it.
STEPS = {f"`{VARIABLE}=fp8`": FP8, f"`{VARIABLE}=all`": INT4}
DEFAULT_TARGET = 0.004


def read_weights(folder: Path) -> dict[str, QuantizedWeight]:
    checkpoint, layout = Checkpoint(str(folder)), Fp8Int4({})
    return {
        f"{name}.weight": QuantizedWeight(
            module.scheme,
            *(layout.convert(module, x, checkpoint.read(f"{name}.{x}")) for x in module.leaves),
        )
        for name, module in layout.read(checkpoint.headers()).items()
    }


def compare(source: str, weights: dict[str, QuantizedWeight]) -> Iterator[list[object]]:
    """Run in float32 through Transformers, so that only the weights differ."""
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    ids = transformers.AutoTokenizer.from_pretrained(source).encode(
        " ".join(PROSE.read_text().split())
    )

    def predict() -> torch.Tensor:
        logits = [model(window[None]).logits[0] for window in torch.tensor(ids).split(512)]
        return torch.cat(logits).log_softmax(-1)

    for name, weight in weights.items():
        model.get_parameter(name).copy_(weight.dequantize())
    exact = predict()
    for step, scheme in STEPS.items():
        for name, weight in weights.items():
            if weight.scheme == scheme:
                model.get_parameter(name).copy_(
                    converted(weight, INT8, torch.bfloat16).dequantize()
                )
        rounded = predict()
        divergence = functional.kl_div(rounded, exact, log_target=True, reduction="batchmean")
        agreement = (rounded.argmax(-1) == exact.argmax(-1)).float().mean()
        verdict = f"{DEFAULT_TARGET}, {'met' if divergence <= DEFAULT_TARGET else 'MISSED'}"
        yield [
            step,
            f"{divergence:.4f}",
            f"{agreement:.1%} of {len(ids)}",
            verdict * (scheme == FP8),
        ]


@torch.no_grad()
def main() -> None:
    for source in sys.argv[1:] or [MODEL]:
        with tempfile.TemporaryDirectory() as work:
            folder = Path(work) / "quantized"
            quantize(source, folder)
            print(f"\n{source} against its exact `fp8_int4`, on the text of the Apache licence\n")
            header = ["Setting", "KL divergence, nats", "Same top-1", "Target"]
            print_table(header, compare(source, read_weights(folder)))


if __name__ == "__main__":
    main()
