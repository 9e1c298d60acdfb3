"""The models that the served benchmarks compare, and their compressed copies, made once."""

import subprocess
from pathlib import Path

from examples.models import download
from examples.server import COMMAND

FOLDER = Path(__file__).parent.parent / "build" / "bench"
MODELS = {
    "smollm2-360m": "HuggingFaceTB/SmolLM2-360M-Instruct",
    "smollm2-1.7b": "HuggingFaceTB/SmolLM2-1.7B-Instruct",
    "granite": "ibm-granite/granite-3.1-1b-a400m-instruct",
}


def original(model: str) -> Path:
    return download(MODELS[model])


def quantized(model: str, scheme: str, *flags: str) -> Path:
    """`scheme` may end in a group size, as `w4a16-g32` does."""
    folder, (name, _, group) = (
        FOLDER / "".join([f"{model}-{scheme}", *flags]),
        scheme.partition("-g"),
    )
    if not folder.exists():
        options = ["--scheme", name, "--no-calibrate", "-o", str(folder), *flags]
        options += ["--group-size", group] if group else []
        subprocess.run([COMMAND, "quantize", MODELS[model], *options], check=True)
    return folder
