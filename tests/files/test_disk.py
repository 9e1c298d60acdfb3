"""Outputs are whole or absent, whatever stops a command."""

import resource
import signal
import subprocess
import sys

import pytest

from tests.released import RELEASED
from vllm_ext_ascend import cli

WRITERS = [["quantize"], ["head"], ["draft-vocab", __file__, "--size", "200"]]
# Stands for a command that is signalled halfway, and again as it cleans up.
HALFWAY = """
import pathlib, signal, sys
from vllm_ext_ascend import cli
from vllm_ext_ascend.cli import head
from vllm_ext_ascend.files.disk import staged

def run(arguments):
    with staged(arguments.output) as stage:
        stage.touch()
        try:
            signal.raise_signal(int(sys.argv[2]))
        finally:
            signal.raise_signal(int(sys.argv[2]))

head.run = run
sys.exit(cli.main(["head", "model", "-o", sys.argv[1]]))
"""


@pytest.mark.parametrize("writer", WRITERS, ids=lambda writer: writer[0])
def test_no_room(tmp_path, capsys, writer):
    command = [writer[0], RELEASED / "dense", *writer[1:], "-o", tmp_path / "out"]
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        status = cli.main(list(map(str, command)))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert status == 1
    assert f"error: cannot write {tmp_path / 'out'} (" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("stop", [signal.SIGHUP, signal.SIGTERM])
def test_signal(tmp_path, stop):
    command = [sys.executable, "-c", HALFWAY, tmp_path / "out", str(stop.value)]
    done = subprocess.run(
        command, capture_output=True, preexec_fn=lambda: signal.signal(stop, signal.SIG_DFL)
    )
    assert (done.returncode, done.stderr) == (130, b"error: interrupted; nothing was written\n")
    assert not list(tmp_path.iterdir())


def test_nohup_is_respected(tmp_path):
    command = ["nohup", sys.executable, "-c", HALFWAY, tmp_path / "out", str(signal.SIGHUP.value)]
    subprocess.run(command, check=True, capture_output=True)
    assert [path.name for path in tmp_path.iterdir()] == ["out"]
