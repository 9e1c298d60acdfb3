"""Write one file that shows how this chip runs the plugin, for a bug report. Nothing is sent.

It runs doctor with its timings, then serves a small random model and compares it with the host's
answers. It takes at most ten minutes, and downloads nothing.
"""

import argparse
import os
import re
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from vllm_ext_ascend import isolation
from vllm_ext_ascend.constants import HEAD_VARIABLE
from vllm_ext_ascend.diagnostics.privacy import without_identities
from vllm_ext_ascend.files.disk import staged, write_json

SECONDS, _DOCTOR_SECONDS = 580, 240
# The error of a step's logits, relative to their spread. Rounding gives a few hundredths.
LIMIT = 0.15
_DRIVER = Path("/usr/local/Ascend/driver/version.info")
_ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_USE_MODELSCOPE": "False",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    HEAD_VARIABLE: "",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-o",
        "--output",
        metavar="FILE",
        type=Path,
        default=Path("chip-report.json"),
        help="the file to write, which must not exist yet (default: %(default)s)",
    )
    parser.add_argument(
        "--eager", action="store_true", help="serve without graphs, to start sooner"
    )


def run(arguments: argparse.Namespace) -> int:
    end = time.monotonic() + SECONDS
    with staged(arguments.output) as stage:
        report = _doctor()
        if _DRIVER.is_file() and (found := re.search(r"^Version=(\S+)", _DRIVER.read_text(), re.M)):
            report["versions"]["driver"] = found[1]
        can_serve = "vllm" in report["versions"] and "dtype" in report["device"]
        report["served"] = [*_served(report["device"], arguments.eager, end)] if can_serve else []
        report["problems"] += [
            f"{each['format']}, {each['mode']}: {each['problem']}"
            for each in report["served"]
            if each["problem"]
        ]
        # So that no file from the tests' double of an NPU is taken for a real chip's.
        report["test_double"] = "NPU_DOUBLE_CHIP" in os.environ
        report["seconds"] = round(time.monotonic() - end + SECONDS)
        write_json(stage, without_identities(report))
    for problem in report["problems"]:
        print(f"FAILED: {problem}")
    if not can_serve:
        print("No model was served, since vLLM or the device is missing.")
    print(f"Wrote {arguments.output}. Nothing was sent; read it, then attach it to an issue.")
    return 1 if report["problems"] else 0


def _doctor() -> dict[str, Any]:
    from vllm_ext_ascend.cli import _versions

    print("Checking and timing the kernels", file=sys.stderr, flush=True)
    try:
        doctor = "vllm_ext_ascend.cli.doctor:findings"
        return isolation.call(doctor, seconds=_DOCTOR_SECONDS, **_ENVIRONMENT)
    except isolation.CallError as cause:
        return {"versions": _versions.installed(), "device": {}, "problems": [f"doctor: {cause}"]}


def _served(device: dict[str, str], eager: bool, end: float) -> Iterator[dict[str, Any]]:
    """A format that fails with graphs is tried without, which tells where the fault lies."""
    # The 310P has no kernel for int4 experts.
    forms = ["int8", "int4 without experts" if "310P" in device["chip"] else "int4"]
    modes = ["eager"] if eager or device["type"] == "cpu" else ["graphs", "eager"]
    for done, form in enumerate(forms):
        until = time.monotonic() + (end - time.monotonic()) / (len(forms) - done)
        for mode in modes:
            print(f"Serving a small model in {form} ({mode})", file=sys.stderr, flush=True)
            result = _serve(form, device["dtype"], mode, until - time.monotonic())
            yield {"format": form, "mode": mode, **result}
            if not result["problem"] or time.monotonic() > until:
                break


def _serve(form: str, dtype: str, mode: str, seconds: float) -> dict[str, Any]:
    variables = _ENVIRONMENT | {"TORCH_COMPILE_DISABLE": str(int(mode == "eager"))}
    with tempfile.TemporaryDirectory() as folder:
        job = "vllm_ext_ascend.diagnostics.served:check", Path(folder), form, dtype, mode != "eager"
        try:
            result = isolation.call(*job, seconds=seconds, **variables)
        except isolation.CallError as cause:
            return {"problem": str(cause)}
    wrong = result["error"] is None or result["error"] > LIMIT
    return result | {"problem": "its answers differ from the host's" if wrong else None}
