"""What int8 activations add to SmolLM2's KL divergence from the original, as vLLM serves it."""

import argparse
import json
import subprocess
from collections.abc import Iterator
from pathlib import Path

from benchmarks.checkpoints import MODELS, quantized
from benchmarks.results import Result, table
from benchmarks.timing import default_device, describe
from examples.server import COMMAND

MODEL, TOKENS, LIMIT = "smollm2-360m", 2048, 0.005
PROSE = Path(__file__).parent.parent / "LICENSE"


def results(corpus: Path = PROSE) -> Iterator[Result]:
    def divergence(*options: str) -> float:
        command: list[str | Path] = [COMMAND, "compare", MODELS[MODEL], folder, corpus]
        command += ["--json", "--tokens", str(TOKENS), "--prompt", "Hello", *options]
        return json.loads(subprocess.check_output(command))["kl"]

    folder = quantized(MODEL, "fp8_int4")
    yield Result(
        *(f"{MODEL} fp8_int4, int8 activations", f"{TOKENS:,} tokens", "BF16 activations", "KL"),
        *(divergence("--activations", "int8"), divergence()),
        limit=LIMIT,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", nargs="?", type=Path, default=PROSE)
    print(describe(default_device()), table(results(parser.parse_args().corpus)), sep="\n\n")
