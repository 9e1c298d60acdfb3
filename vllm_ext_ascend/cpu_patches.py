"""The diffs in `patches/`, which mend faults of vLLM's CPU backend. NPU and CUDA need none."""

import re
import shutil
from collections.abc import Iterator
from importlib import util
from pathlib import Path

from vllm_ext_ascend.errors import InputError

COMMAND = "vllm-ext-ascend patch-cpu"
DIFFS = sorted((Path(__file__).parent / "patches").glob("*.diff"))


def engine_root() -> Path:
    """Return the folder that holds the `vllm` package, without importing it."""
    spec = util.find_spec("vllm")
    if spec is None or spec.origin is None:
        raise InputError("vLLM is not installed, so there is nothing to patch; install it first")
    return Path(spec.origin).parent.parent


def pending(root: Path) -> list[str]:
    """Name the diffs whose faulty lines are still in the engine."""
    return [
        diff.stem
        for diff in DIFFS
        if any(old in _read(root / file) for file, old, _ in hunks(diff))
    ]


def apply(root: Path) -> None:
    """Apply the diffs that are pending. If one does not fit, change nothing."""
    if not DIFFS:
        raise InputError("this install of vllm-ext-ascend lacks its patches; install it again")
    texts: dict[Path, str] = {}
    for diff in DIFFS:
        for file, old, new in hunks(diff):
            text = texts.get(root / file) or _read(root / file)
            if text.count(old) == 1:
                texts[root / file] = text.replace(old, new)
            elif new not in text:
                raise InputError(f"{diff.name} does not fit {root / file}; install vLLM 0.30.0")
    for path, text in texts.items():
        # A new file, because installers hard-link this one into other environments.
        stage = path.with_suffix(".partial")
        stage.write_text(text, encoding="utf-8")
        shutil.copymode(path, stage)
        stage.replace(path)


def hunks(diff: Path) -> Iterator[tuple[str, str, str]]:
    """Yield each hunk of a unified diff as its file, its old text and its new text."""
    for part in re.split(r"^--- .*\n\+\+\+ b/", _read(diff), flags=re.MULTILINE)[1:]:
        file, *bodies = re.split(r"^@@.*\n", part, flags=re.MULTILINE)
        for body in bodies:
            lines = body.splitlines(keepends=True)
            old, new = (
                "".join(line[1:] or "\n" for line in lines if line[0] != other) for other in "+-"
            )
            yield file.strip(), old, new


def _read(path: Path) -> str:
    return path.read_text(encoding="utf-8") if path.exists() else ""
