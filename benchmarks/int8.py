"""What the int8 form adds to the error of `fp8_int4`, on real weights. It needs no NPU."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch
import transformers
from torch.nn import functional
from vllm_ext_ascend.ops.int8 import VARIABLE, to_int8
from vllm_ext_ascend.ops.reference import decode_fp8, decode_int4, decode_int8

from benchmarks.timing import print_table
from vllm_ext_ascend.files.shards import Checkpoint
from vllm_ext_ascend.quantizer.convert import quantize
from vllm_ext_ascend.weights.fp8_int4 import Kind, read_layout

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
PROSE = Path(__file__).parent.parent / "LICENSE"
# Each step rounds these kinds once more than the step before it.
STEPS = {f"`{VARIABLE}=fp8`": Kind.FP8, f"`{VARIABLE}=all`": Kind.INT4}


def compare(folder: Path) -> Iterator[list[object]]:
    """Run in float32 through Transformers, so that only the weights differ."""
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    text = " ".join(PROSE.read_text().split())
    windows = torch.tensor(transformers.AutoTokenizer.from_pretrained(MODEL).encode(text)).split(
        512
    )
    checkpoint = Checkpoint(str(folder))
    layout = read_layout(checkpoint.headers())

    def predict() -> torch.Tensor:
        return torch.cat([model(window[None]).logits[0] for window in windows]).log_softmax(-1)

    def load(kinds: list[Kind], as_int8: bool) -> float:
        """Return how far the weights moved, over their norm."""
        moved = size = 0.0
        for name in (name for name, module in layout.items() if module.kind in kinds):
            int4 = layout[name].kind is Kind.INT4
            codes = checkpoint.read(f"{name}.weight").view(torch.uint8)
            stored = codes, checkpoint.read(f"{name}.weight_scale")
            if as_int8:
                new = decode_int8(*to_int8(*stored, int4, torch.bfloat16))
            else:
                new = (decode_int4 if int4 else decode_fp8)(*stored)
            old = model.get_parameter(f"{name}.weight")
            moved, size = moved + (new - old).square().sum(), size + old.square().sum()
            old.copy_(new)
        return (moved / size) ** 0.5

    def row(before: torch.Tensor, after: torch.Tensor) -> list[object]:
        divergence = functional.kl_div(after, before, log_target=True, reduction="batchmean")
        agreement = (after.argmax(-1) == before.argmax(-1)).float().mean()
        return [f"{divergence:.5f}", f"{agreement:.1%} of {len(after)}"]

    original = predict()
    error = load(list(Kind), as_int8=False)
    exact = predict()
    yield ["`fp8_int4`", "BF16", f"{error:.2%} (all)", *row(original, exact)]
    for name, kind in STEPS.items():
        error = load([kind], as_int8=True)
        yield [name, "`fp8_int4`", f"{error:.2%} ({kind.value}s)", *row(exact, predict())]


@torch.no_grad()
def main() -> None:
    with tempfile.TemporaryDirectory() as work:
        folder = Path(work) / "quantized"
        quantize(MODEL, folder)
        print(f"\n{MODEL}, on the text of the Apache licence\n")
        header = ["Weights", "Against", "Weight error", "KL divergence, nats", "Same top-1"]
        print_table(header, compare(folder))


if __name__ == "__main__":
    main()
