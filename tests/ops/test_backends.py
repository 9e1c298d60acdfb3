import logging

import torch

from vllm_ext_ascend.logs import logger
from vllm_ext_ascend.ops import backend_for

CPU = torch.device("cpu")


def test_the_cpu_gets_the_tuned_backend():
    assert backend_for(CPU).name == "cpu"


def test_a_missing_compiler_is_reported(monkeypatch, caplog):
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setattr(logger, "handlers", [caplog.handler])
    assert backend_for.__wrapped__(CPU).name == "reference"
    warning = next(record for record in caplog.records if record.levelno == logging.WARNING)
    assert "cannot run no-such-compiler; install g++" in warning.getMessage()
