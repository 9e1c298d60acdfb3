"""Read small files with clear errors, and write outputs whole or not at all."""

import contextlib
import errno
import json
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from vllm_ext_ascend.errors import InputError, first_line

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise InputError(f"{path} must hold a JSON object")
    return content


def write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n")


def refuse_existing(path: Path) -> None:
    if os.path.lexists(path):
        raise InputError(f"{path} already exists; remove it or choose another output")


@contextlib.contextmanager
def staged(target: Path) -> Iterator[Path]:
    """Yield a path to build a file or folder at, which becomes `target` once it is complete."""
    refuse_existing(target)
    try:
        yield from _stage(target)
    except (OSError, SafetensorError) as error:
        if isinstance(error, OSError) and error.errno not in _NO_ROOM:
            raise
        cause = getattr(error, "strerror", None) or first_line(error)
        raise InputError(
            f"cannot write {target} ({cause}); free some space, or choose another output"
        ) from error


def _stage(target: Path) -> Iterator[Path]:
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(".partial", f".{target.name}.", target.parent) as folder:
        stage = Path(folder) / target.name
        yield stage
        # safetensors writes for the owner alone, but servers often run as another user.
        probe = Path(folder) / f"{target.name}.mode"
        probe.touch()
        for path in (stage, *stage.rglob("*")):
            if path.is_file():
                path.chmod(probe.stat().st_mode)
                with path.open("rb") as file:
                    os.fsync(file.fileno())
        refuse_existing(target)
        stage.rename(target)
