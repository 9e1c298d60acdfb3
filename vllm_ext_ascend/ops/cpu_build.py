"""Compile the CPU kernels for this machine on first use, and keep the result."""

import hashlib
import os
import platform
import shlex
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

SOURCES = Path(__file__).parent / "csrc"
FLAGS = ("-std=c++17", "-O3", "-ffp-contract=fast", "-fopenmp", "-fPIC", "-shared", "-Wno-psabi")
NATIVE = ("-march=native",) if platform.machine() in ("x86_64", "aarch64") else ()


def _run(command: Sequence[str]) -> bytes:
    try:
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True)
    except OSError as error:
        raise RuntimeError(f"cannot run {command[0]}; install g++ or set CXX") from error
    if done.returncode:
        raise RuntimeError(f"{command[0]} failed: {done.stderr.decode(errors='replace').strip()}")
    return done.stdout


def build(target: Sequence[str] = NATIVE) -> Path:
    """Return the shared library for the instruction set that the `target` flags select."""
    compiler = [*shlex.split(os.environ.get("CXX") or "c++"), *FLAGS, *target]
    # The compiler's macros name its version and the instruction set, so machines can share a cache.
    macros = sorted(_run([*compiler, "-dM", "-E", "-x", "c++", "-"]).splitlines())
    sources = [path.read_bytes() for path in sorted(SOURCES.iterdir())]
    digest = hashlib.sha256(b"\n".join([*macros, *sources, shlex.join(FLAGS).encode()]))
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "vllm-ext-ascend"
    library = cache / f"linear-{digest.hexdigest()[:16]}.so"
    if not library.exists():
        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache) as folder:
            partial = Path(folder) / library.name
            _run([*compiler, str(SOURCES / "linear.cpp"), "-o", str(partial)])
            partial.replace(library)
    return library
