import signal

import pytest

from vllm_ext_ascend.cli import main

BARS = ("Quantizing", "Calibrating", "Smoothing", "Writing", "Measuring")
FP8_INT4 = ("--scheme", "fp8_int4", "--no-calibrate")


@pytest.fixture
def cli(capsys):
    """Run the command, and return its output, or its one-line error if `fails`."""

    def run(*arguments, fails=False):
        capsys.readouterr()
        status = main([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        assert bool(status) == fails, err
        if not fails:
            return out
        (line,) = [line for line in err.splitlines() if line and not line.startswith(BARS)]
        assert line.startswith("error: ")
        return line

    handler = signal.getsignal(signal.SIGTERM)
    yield run
    signal.signal(signal.SIGTERM, handler)
