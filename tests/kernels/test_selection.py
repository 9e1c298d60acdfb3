"""The choice of a kernel, and its check at load."""

import logging

import pytest
import torch

from tests.kernels.cases import CPU, random_weight, using
from tests.support import npu_double
from vllm_ext_ascend import kernels
from vllm_ext_ascend.kernels import Matmul, selection
from vllm_ext_ascend.kernels.ascend.weight_quant import PerChannel
from vllm_ext_ascend.kernels.check import check
from vllm_ext_ascend.kernels.reference import Reference
from vllm_ext_ascend.logs import logger
from vllm_ext_ascend.weights.scheme import FP8, Scheme

INT4 = Scheme(4, 16)


@pytest.fixture
def warnings(monkeypatch, caplog):
    monkeypatch.setattr(logger, "handlers", [caplog.handler])
    monkeypatch.setattr(logger, "propagate", False)
    return lambda: [r.getMessage() for r in caplog.records if r.levelno == logging.WARNING]


def matmul(scheme=INT4, rows=300):
    return Matmul(scheme, rows, 64, torch.bfloat16, torch.bfloat16)


def test_the_cpu_gets_its_tuned_kernel():
    assert kernels.select(matmul(), CPU).name == "cpu"


def test_a_device_without_kernels_is_reported(warnings):
    assert selection.tuned.__wrapped__(torch.device("mps")).kernels == ()
    (warning,) = warnings()
    assert "slower portable one runs: the plugin has none for this kind of device" in warning


def crash(run, *operands):
    raise RuntimeError("ACL error\n561000")


def swap_nibbles(run, x, operands, bias):
    return run(x, [operands[0] * 16 + operands[0] // 16, operands[1]], bias)


def flush_subnormals(run, x, operands, bias):
    return run(x, [torch.where(operands[0] % 128 < 8, 0, operands[0]), operands[1]], bias)


def drop_bias(run, x, operands, bias):
    return run(x, operands, None)


def need_bias(run, x, operands, bias):
    return run(x, operands, bias) * (bias is not None)


def give_nan(run, *operands):
    return run(*operands).index_fill_(1, torch.tensor(299), torch.nan)


def misread_the_last_block(run, x, operands, bias):
    codes = torch.cat([operands[0][:256], operands[0][32:76]])
    return run(x, [codes, operands[1]], bias)


def fail_on_many_tokens(run, x, operands, bias):
    return run(x if len(x) < 70 else x.flip(0), operands, bias)


@pytest.mark.parametrize(
    ("scheme", "fault", "cause"),
    [
        (INT4, crash, "RuntimeError: ACL error 561000"),
        (INT4, swap_nibbles, "its error is"),
        (INT4, drop_bias, "its error is"),
        (INT4, need_bias, "its error is"),
        (INT4, misread_the_last_block, "its error is"),
        (INT4, fail_on_many_tokens, "at 70 tokens"),
        (FP8, flush_subnormals, "its error is"),
        (FP8, give_nan, "not finite"),
    ],
)
def test_the_next_tuned_kernel_replaces_a_faulty_one(warnings, scheme, fault, cause):
    class Sound(Reference):
        name = "sound"

    class Faulty(Reference):
        name = "faulty"

        def apply(self, *arguments):
            return fault(super().apply, *arguments)

        def token_counts(self):
            return 1, 70

    with using([Faulty, Sound]):
        chosen = kernels.select(matmul(scheme), CPU)
        assert kernels.select(matmul(scheme), CPU) is chosen
        assert kernels.active() == [chosen]
    assert type(chosen) is Sound
    (warning,) = warnings()
    assert f"The faulty kernel failed its check for {scheme}" in warning
    assert cause in warning


@pytest.mark.parametrize("kept", [0, -1])
def test_a_kernel_that_keeps_a_weight_fails(kept):
    class Keeping(Reference):
        repacks, seen = True, ()

        def prepare(self, weight):
            self.seen = (*self.seen, super().prepare(weight))
            return self.seen[-1]

        def apply(self, x, operands, bias):
            return super().apply(x, self.seen[kept], bias)

    assert "its error is" in check(Keeping(matmul(), CPU)).problem


def test_the_check_leaves_the_random_state_alone():
    before = torch.get_rng_state()
    assert not check(Reference(matmul(), CPU)).problem
    assert torch.equal(torch.get_rng_state(), before)


def test_a_matmul_is_one_traceable_operator():
    weight, _ = random_weight(INT4, 8, 64)
    kernel, x = (
        kernels.select(Matmul.of(weight, torch.bfloat16), CPU),
        torch.randn(2, 64).bfloat16(),
    )
    arguments = x, list(kernel.prepare(weight)), None, kernel.key, 8
    verdicts = torch.library.opcheck(torch.ops.ext_ascend.matmul.default, arguments)
    assert set(verdicts.values()) == {"SUCCESS"}
    with pytest.raises(ValueError, match="do not fit int4 g16, 8 × 64"):
        kernels.matmul(kernel, x[:, :32], arguments[1])


def test_experts_are_one_traceable_operator():
    weight, _ = random_weight(INT4, 3, 8, 64)
    kernel = kernels.select(Matmul.of(weight, torch.bfloat16), CPU)
    x, ids = torch.randn(2, 64).bfloat16(), torch.tensor([[2, 0], [1, -1]])
    arguments = x, ids, list(kernel.prepare_experts(weight)), kernel.key, 8
    verdicts = torch.library.opcheck(torch.ops.ext_ascend.experts.default, arguments)
    assert set(verdicts.values()) == {"SUCCESS"}


def test_the_log_says_why_each_kernel_refuses(monkeypatch):
    lines, half = [], torch.float16
    monkeypatch.setattr(selection.logger, "info", lambda text, *parts: lines.append(text % parts))
    with npu_double.installed("A2"), using([PerChannel]):
        for scheme, columns, dtype, reason in (
            (Scheme(8), 64, torch.float32, "float32 inputs"),
            (Scheme(4), 68, half, "unaligned int4"),
            (Scheme(4, 16), 64, half, "groups"),
        ):
            assert (
                selection.select(Matmul(scheme, 16, columns, dtype, half), CPU).name == "portable"
            )
            assert lines[-1].endswith(f"weight-quant: it takes no {reason}")
