"""Call a function in a process of its own, which may print, crash, hang or fill a device."""

import contextlib
import os
import pickle
import pkgutil
import re
import signal
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path
from typing import Any

from vllm_ext_ascend.errors import first_line

# A call from such a process stays in its group, so that it ends with it.
_is_isolated = False


class CallError(Exception):
    def __init__(self, cause: str, log: str) -> None:
        super().__init__(cause)
        self.log = log


def call(function: str, *arguments: Any, seconds: float | None = None, **variables: str) -> Any:
    """Return the result of `function`, a `module:name`, and leave none of its processes behind."""
    with tempfile.TemporaryDirectory() as folder, (log := Path(folder, "log")).open("wb") as output:
        Path(folder, "call").write_bytes(pickle.dumps((function, arguments)))
        process = subprocess.Popen(
            [sys.executable, "-c", f"from {__name__} import answer; answer({folder!r})"],
            stdout=output,
            stderr=output,
            env=os.environ | variables,
            start_new_session=not _is_isolated,
        )
        try:
            status, cause = process.wait(seconds), None
        except subprocess.TimeoutExpired:
            cause = f"it did not finish in {seconds:.0f} seconds"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        if (result := Path(folder, "result")).exists():
            return pickle.loads(result.read_bytes())
        text = log.read_text(errors="replace")
    raise CallError(cause or _cause(text) or f"exit status {status}", text)


def answer(folder: str) -> None:
    global _is_isolated
    _is_isolated = True
    try:
        function, arguments = pickle.loads(Path(folder, "call").read_bytes())
        Path(folder, "result").write_bytes(pickle.dumps(pkgutil.resolve_name(function)(*arguments)))
    except Exception as error:
        traceback.print_exc()
        kind = "InputError" if isinstance(error, ValueError) else type(error).__name__
        sys.exit(f"{kind}: {first_line(error)}")


def _cause(log: str) -> str:
    """A refusal says most, and then a worker's first: later ones only tell of its end."""
    found = re.findall(r"^(\(.*?pid=)?.*?(\w*(?:Error|Exception|: error)): (.+)", log, re.M)
    ours = [text for _, kind, text in found if kind == "InputError"]
    ranked = [each for each in found if each[0]] + found[::-1]
    return next(iter(ours + [f"{kind}: {text}".lstrip(": ") for _, kind, text in ranked]), "")[:300]
