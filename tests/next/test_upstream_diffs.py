"""The diffs for upstream apply to its newest releases, and use no name that is undefined."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from vllm_ext_ascend.plugin.v0_30.cpu_patches import engine_root, git_apply

ROOT = Path(__file__).parents[2]
SOURCES = {"vllm": engine_root(), "vllm-ascend": Path(sys.prefix, "vendor")}


@pytest.mark.parametrize("diff", sorted(ROOT.glob("patches/*/*.diff")), ids=lambda diff: diff.stem)
def test_it_applies(diff, tmp_path):
    files = re.findall(r"^\+\+\+ b/(.+)", diff.read_text(), re.MULTILINE)
    for file in files:
        (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(SOURCES[diff.parent.name] / file, tmp_path / file)
    assert git_apply(tmp_path, [diff]) is None
    lint = [ROOT / ".venv/bin/ruff", "check", "--isolated", "--no-cache", "--select", "F82", *files]
    subprocess.run(lint, cwd=tmp_path, check=True)
