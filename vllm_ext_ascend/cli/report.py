"""Write one file that shows how this chip runs the plugin, for a bug report. Nothing is sent."""

import argparse
import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from vllm_ext_ascend.cli._arguments import Commands
from vllm_ext_ascend.constants import HEAD_VARIABLE
from vllm_ext_ascend.diagnostics.privacy import without_identities
from vllm_ext_ascend.files.disk import read_json, staged, write_json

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


def add_to(commands: Commands) -> None:
    details = (
        "It runs doctor with its timings, then serves a small random model and compares it with "
        "the host's answers. It takes at most ten minutes, and downloads nothing."
    )
    parser = commands.add_parser("report", help=__doc__, description=f"{__doc__} {details}")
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
    parser.set_defaults(run=run)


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
    code = "from vllm_ext_ascend.cli import main; main(['doctor', '--json'])"
    output, cause = _python(["-c", code], _DOCTOR_SECONDS)
    # A device's libraries may print before and after it.
    if found := re.search(r"^\{$.*^\}$", output, re.M | re.S):
        return dict(json.loads(found[0]))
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
    with tempfile.TemporaryDirectory() as folder:
        job = ["-m", "vllm_ext_ascend.diagnostics.served", folder, form, dtype, mode]
        _, cause = _python(job, seconds, TORCH_COMPILE_DISABLE=str(int(mode == "eager")))
        if not (file := Path(folder, "result.json")).exists():
            return {"problem": cause}
        result = read_json(file)
    wrong = result["error"] is None or result["error"] > LIMIT
    return result | {"problem": "its answers differ from the host's" if wrong else None}


def _python(arguments: list[str], seconds: float, **variables: str) -> tuple[str, str]:
    """Return a step's output, and why it failed if it did. A faulty device may crash or hang it."""
    with tempfile.TemporaryFile("w+", errors="replace") as out, tempfile.TemporaryFile() as errors:
        environment = os.environ | _ENVIRONMENT | variables
        process = subprocess.Popen(
            [sys.executable, *arguments],
            stdout=out,
            stderr=errors,
            env=environment,
            start_new_session=True,
        )
        try:
            status = process.wait(seconds)
        except subprocess.TimeoutExpired:
            status = None
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        out.seek(0)
        errors.seek(0)
        output, causes = (
            out.read(),
            re.findall(rb"^[\w.]*(?:Error|Exception): .+", errors.read(), re.M),
        )
    if status is None:
        return output, f"it did not finish in {seconds:.0f} seconds"
    return output, causes[-1].decode(errors="replace") if causes else f"exit status {status}"
