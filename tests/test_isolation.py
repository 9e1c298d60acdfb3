"""A call in a process of its own."""

import contextlib
import tempfile
import time

import psutil
import pytest

from vllm_ext_ascend.isolation import CallError, call


def test_it_returns_the_result_under_the_variables():
    assert call("os:getenv", "A_NAME", A_NAME="a value") == "a value"


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ("print('OSError: only a warning'); 1 / 0", "^ZeroDivisionError: division by zero$"),
        ("print('(Worker pid=7) KeyError: 3', flush=True); 1 / 0", "^KeyError: 3$"),
        ("print('(Worker pid=7) KeyError: 3\\n(Worker pid=8) InputError: x'); 1 / 0", "^x$"),
        ("import os; os._exit(9)", "^exit status 9$"),
    ],
)
def test_a_failure_names_its_cause(code, cause):
    with pytest.raises(CallError, match=cause):
        call("builtins:exec", code)


def test_a_call_that_hangs_is_ended_with_the_calls_that_it_made():
    code = "import os, time; print(os.getpid(), flush=True, file=open(%r, 'w')); time.sleep(900)"
    with tempfile.NamedTemporaryFile("r") as file:
        with pytest.raises(CallError, match="did not finish in 3 seconds"):
            call("vllm_ext_ascend.isolation:call", "builtins:exec", code % file.name, seconds=3)
        inner = int(file.read())
    with contextlib.suppress(psutil.NoSuchProcess):
        time.sleep(0.5)
        assert psutil.Process(inner).status() == psutil.STATUS_ZOMBIE
