"""Compile the CPU kernels on first use, and keep the result."""

import contextlib
import ctypes
import hashlib
import os
import platform
import shlex
import subprocess
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path

from vllm_ext_ascend.kernels.cpu import cache

SOURCES = Path(__file__).parent / "csrc"
FLAGS = (
    *("-std=c++17", "-O2", "-ffp-contract=fast", "-fopenmp"),
    *("-fPIC", "-shared", "-fvisibility=hidden", "-Wno-psabi"),
)
NATIVE = ("-march=native",) if platform.machine() in ("x86_64", "aarch64") else ()


def build(target: Sequence[str] = NATIVE) -> tuple[str, ctypes.CDLL]:
    """Return the name and the library of the instruction set that the `target` flags select."""
    compiler = [*shlex.split(os.environ.get("CXX") or "c++"), *FLAGS, *target]
    # The compiler's macros name its version and the instruction set, so machines can share a cache.
    macros = sorted(_run([*compiler, "-dM", "-E", "-x", "c++", "-"]).splitlines())
    sources = [path.read_bytes() for path in sorted(SOURCES.iterdir())]
    digest = hashlib.sha256(b"\n".join([*macros, *sources, shlex.join(FLAGS).encode()]))
    name = f"matmul-{digest.hexdigest()[:16]}"
    file = f"{name}.so"
    if library := _first_to_load(path for path, _ in cache.find(file)):
        return name, library
    try:
        with tempfile.TemporaryDirectory() as folder:
            fresh = Path(folder) / file
            _run([*compiler, str(SOURCES / "matmul.cpp"), "-o", str(fresh)])
            kept = _first_to_load(cache.keep(file, fresh.read_bytes()))
            return name, kept or ctypes.CDLL(str(fresh))
    except OSError as error:
        raise RuntimeError(f"cannot build the CPU kernels: {error}") from error


def _first_to_load(paths: Iterable[Path]) -> ctypes.CDLL | None:
    for path in paths:
        with contextlib.suppress(OSError):  # A folder may be mounted `noexec`.
            return ctypes.CDLL(str(path))
    return None


def _run(command: Sequence[str]) -> bytes:
    try:
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True)
    except OSError as error:
        raise RuntimeError(f"cannot run {command[0]}; install g++ or set CXX") from error
    if done.returncode:
        raise RuntimeError(f"{command[0]} failed: {done.stderr.decode(errors='replace').strip()}")
    return done.stdout
