"""The oldest Transformers that vLLM 0.30 allows. `make test-next` has the newest."""

import os
import subprocess
import sys
from pathlib import Path

from tests.install.conftest import ROOT

OLDEST = "5.10.4"
TESTS = ["wemm/test_encode.py", "wemm/test_standalone.py", "layers/test_transformers.py"]


def test_wemm_and_the_quantizer(tmp_path):
    install = [Path(sys.executable).with_name("uv"), "pip", "install", "-p", sys.executable]
    subprocess.run(
        [*install, "--no-deps", "--target", tmp_path, f"transformers=={OLDEST}"], check=True
    )
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, (tmp_path, ROOT)))}
    version = [sys.executable, "-c", "import transformers; print(transformers.__version__)"]
    assert subprocess.check_output(version, env=env, text=True).strip() == OLDEST
    tests = [ROOT / "tests" / name for name in TESTS]
    subprocess.run([sys.executable, "-m", "pytest", "-q", *tests], env=env, cwd=ROOT, check=True)
