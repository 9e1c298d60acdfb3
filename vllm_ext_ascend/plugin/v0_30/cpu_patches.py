"""The diffs in `patches/`, which fix faults of vLLM's CPU backend. `git apply` applies them."""

import os
import subprocess
from importlib import util
from pathlib import Path

from vllm_ext_ascend.errors import InputError

COMMAND = "vllm-ext-ascend patch-cpu"
# A wheel holds them inside the package, and a checkout beside it.
_PLACES = (folder / "patches" for folder in Path(__file__).parents[2:4])
DIFFS = next(filter(None, (sorted(place.glob("*.diff")) for place in _PLACES)), [])


def engine_root() -> Path:
    """Return the folder that holds the `vllm` package, without importing it."""
    spec = util.find_spec("vllm")
    if spec is None or spec.origin is None:
        raise InputError("vLLM is not installed, so there is nothing to patch; install it first")
    return Path(spec.origin).parent.parent


def pending(root: Path) -> list[str]:
    """Name the diffs whose faulty lines are still in the engine."""
    return [diff.stem for diff in DIFFS if git_apply(root, [diff], "--check") is None]


def apply(root: Path) -> None:
    """Apply the diffs that are pending. If one does not fit, change nothing."""
    if not DIFFS:
        raise InputError("this install of vllm-ext-ascend lacks its patches; install it again")
    names = pending(root)
    for diff in DIFFS:
        if diff.stem not in names and (cause := git_apply(root, [diff], "--check", "--reverse")):
            raise InputError(f"{diff.name} does not fit {root} ({cause}); install vLLM 0.30.0")
    if names and (cause := git_apply(root, [diff for diff in DIFFS if diff.stem in names])):
        raise InputError(f"cannot patch {root} ({cause}); check that you may write there")


def git_apply(root: Path, diffs: list[Path], *options: str) -> str | None:
    """Return git's objection, if any. It writes new files, so hard links elsewhere keep theirs."""
    # No repository: inside one, as a .venv often is, paths would count from its top.
    environment = os.environ | {"GIT_DIR": os.devnull}
    command = ["git", "apply", "--whitespace=nowarn", *options]
    patch = b"".join(diff.read_bytes() for diff in diffs)
    try:
        result = subprocess.run(
            command, input=patch, cwd=root, env=environment, capture_output=True
        )
    except FileNotFoundError as error:
        raise InputError("the patches to vLLM's CPU backend need git; install it") from error
    return result.stderr.decode().strip().splitlines()[-1] if result.returncode else None
