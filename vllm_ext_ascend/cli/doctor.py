"""Check this machine's versions, features and kernels, and time each weight format."""

import argparse
import dataclasses
import json
import platform
from typing import TYPE_CHECKING, Any

from vllm_ext_ascend import isolation
from vllm_ext_ascend.plugin import versions

if TYPE_CHECKING:
    import torch


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one object, for a bug report")
    parser.add_argument(
        "--dtype",
        choices=("bfloat16", "float16", "float32"),
        help="the default is bfloat16, or float16 on a chip that lacks it",
    )


def run(arguments: argparse.Namespace) -> int:
    report = findings(arguments.dtype)
    print(json.dumps(report, indent=2) if arguments.json else _as_text(report))
    return 1 if report["problems"] else 0


def findings(dtype: str | None = None) -> dict[str, Any]:
    from vllm_ext_ascend.cli import _versions

    report: dict[str, Any] = {"versions": _versions.installed(), "device": {}, "kernels": []}
    problems = report["problems"] = []
    try:
        _examine(report, dtype)
    except Exception as error:  # On a broken install even `import torch` fails. Report that too.
        problems.append(f"the checks stopped at {type(error).__name__}: {error}")
    problems += _versions.misfits(report["versions"], report["device"].get("type", ""))
    if "vllm" in report["versions"] and not versions.before(versions.FLOOR):
        _bind_features(report)
    return report


def _bind_features(report: dict[str, Any]) -> None:
    try:  # A vLLM that is broken may print, exit or crash on import.
        report["features"] = isolation.call("vllm_ext_ascend.plugin.survey:survey")
    except isolation.CallError as cause:
        report["problems"].append(f"vLLM cannot be imported: {cause}")
        return
    report["problems"] += [
        f"{name} cannot work on this vLLM: {problem}; {versions.USE_A_TESTED_ONE}"
        for name, problem in report["features"].items()
        if problem
    ]


def _examine(report: dict[str, Any], dtype_name: str | None) -> None:
    import torch

    from vllm_ext_ascend.diagnostics import survey, timing
    from vllm_ext_ascend.kernels.ascend.chips import allow_nz, turn_jit_off

    found = torch.accelerator.current_accelerator(check_available=True)
    device = torch.device(found.type, 0) if found else torch.device("cpu")
    if toolkit := {"cuda": "cuda", "npu": "cann"}.get(device.type):
        report["versions"][toolkit] = str(getattr(torch.version, toolkit, None) or "unknown")
    report["device"] = {"type": device.type, "chip": _chip(device)}
    turn_jit_off(device)
    allow_nz(device)
    dtype = getattr(torch, dtype_name) if dtype_name else timing.usual_dtype(device)
    report["device"]["dtype"] = str(dtype).removeprefix("torch.")
    report["matrix"] = [survey.ROWS, survey.COLUMNS]
    with torch.inference_mode():
        for finding in survey.survey(device, dtype, report["problems"]):
            report["kernels"].append(dataclasses.asdict(finding))
        for finding in survey.of_ascend(device, dtype, report["problems"]):
            report.setdefault("ascend", []).append(dataclasses.asdict(finding))
    report["fastest"] = survey.fastest([survey.Finding(**found) for found in report["kernels"]])


def _chip(device: "torch.device") -> str:
    import torch

    from vllm_ext_ascend.kernels.ascend.chips import chip

    if device.type == "cpu":
        return f"{platform.machine()} ({torch.backends.cpu.get_cpu_capability()})"
    name = torch.get_device_module(device).get_device_name(device)
    if device.type == "cuda":
        return "{} (sm_{}{})".format(name, *torch.cuda.get_device_capability(device))
    return f"{name} ({chip()})" if device.type == "npu" else name


def _as_text(report: dict[str, Any]) -> str:
    lines = [f"{name:<17}{version}" for name, version in report["versions"].items()]
    lines.append(f"{'device':<17}{', '.join(report['device'].values()) or 'unknown'}")
    if "vllm" not in report["versions"]:
        lines.append("vLLM is not installed, so this machine cannot serve.")
    if features := report.get("features"):
        lines += ["", "Whether each feature's hooks fit this vLLM:"]
        lines += [f"{'no' if problem else 'yes':<5}{name}" for name, problem in features.items()]
    if report["kernels"]:
        row = "{:<14}{:>6}  {:<24}{:>8}{:>8}".format
        lines += [
            "",
            "Speed is against a dense {} × {} matrix, or dense experts.".format(*report["matrix"]),
        ]
        lines.append(row("Format", "Tokens", "Kernel", "Error", "Speed"))
        for found in (*report["kernels"], *report.get("ascend", ())):
            error = "failed" if found["error"] is None else f"{found['error']:.1e}"
            speed = "failed" if found["speed"] is None else f"{found['speed']:.2f}×"
            lines.append(row(found["kernel"], found["tokens"], found["route"], error, speed))
        lines.append("")
        for tokens, name in report.get("fastest", {}).items():
            lines.append(f"Fastest at {tokens} token{'s' * (tokens > 1)}: {name}")
    verdict = [f"FAILED: {problem}" for problem in report["problems"]]
    return "\n".join([*lines, "", *(verdict or ["The versions fit, and every kernel passed."])])
