"""What the conformance suite cannot show of the CUDA kernels."""

import functools
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

pytest.importorskip("triton")

from triton.runtime.interpreter import InterpreterBuilder

from tests.kernels.cases import CPU, random_weight
from tests.ops.cases import assert_product
from tests.support import triton_host
from tests.support.engine import EngineError, in_process
from vllm_ext_ascend.diagnostics.timing import capture
from vllm_ext_ascend.kernels import Matmul, cuda
from vllm_ext_ascend.kernels.check import check
from vllm_ext_ascend.kernels.cuda import triton_code, triton_kernel
from vllm_ext_ascend.kernels.cuda.vllm_kernel import Vllm, without_an_engine
from vllm_ext_ascend.weights.scheme import FP8, INT8, Scheme

INT4 = Scheme(4, 16)


def launch(scheme, columns, dtype, capability=90, counts=None):
    weight, _ = random_weight(scheme, 256, columns)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(triton_kernel, "processors", lambda _: 132)
        patch.setattr(triton_kernel, "launches_early", lambda _: capability >= 90)
        kernel = triton_kernel.Triton(Matmul.of(weight, dtype), CPU)
    bias = torch.zeros(256, dtype=dtype) if dtype == torch.float16 else None
    for tokens in counts or kernel.token_counts():
        kernel.apply(torch.zeros(tokens, columns, dtype=dtype), kernel.prepare(weight), bias)


@pytest.mark.parametrize(
    ("capability", "dtype", "columns", "int4"),
    [
        (80, torch.float16, 4304, INT4),
        (90, torch.bfloat16, 2048, INT4),
        (100, torch.bfloat16, 2048, Scheme(4, 128)),
    ],
    ids=str,
)
def test_every_path_compiles(capability, dtype, columns, int4):
    with triton_host.compiled_for(capability) as binaries:
        for scheme in (int4, FP8, INT8):
            launch(scheme, columns, dtype, capability)
    assert {binary.name for binary in binaries} == {"matmul", "add_parts", "expand"}
    for binary in binaries:
        assert binary.asm["cubin"].startswith(b"\x7fELF")
        assert f".target sm_{capability}" in binary.asm["ptx"]
        assert ("mma" in binary.asm["ptx"]) == (binary.name == "matmul")
        assert "e4m3" not in binary.asm["ptx"]
        assert ("griddepcontrol.wait" in binary.asm["ptx"]) == binary.metadata.launch_pdl
        assert binary.metadata.shared <= 99 * 1024


def test_the_check_compiles_all_that_will_serve():
    with triton_host.compiled_for(90) as checked:
        launch(INT4, 2048, torch.bfloat16)
    with triton_host.compiled_for(90) as served:
        launch(INT4, 2048, torch.bfloat16, counts=(1, 8, 16, 32, 64, 128, 256))
    assert {binary.hash for binary in served} == {binary.hash for binary in checked}


@pytest.mark.cuda
@pytest.mark.parametrize("scheme", [INT4, FP8, INT8], ids=str)
def test_a_chain_of_matmuls_gives_the_bits_of_its_steps(scheme):
    """A kernel that is launched early must not read its input before it has been written."""
    device, (weight, dense) = torch.device("cuda", 0), random_weight(scheme, 2048, 2048)
    shrink = 2 ** -dense.norm(dim=1).square().mean().sqrt().log2().round()
    weight, dense = replace(weight, scales=weight.scales * shrink), dense * shrink
    kernel = triton_kernel.Triton(Matmul.of(weight, torch.bfloat16), device)
    operands = kernel.prepare(weight.to(device))

    def chain(x, between=lambda: None):
        steps = [x]
        for _ in range(8):
            steps.append(kernel.apply(steps[-1], operands, None))
            between()
        return torch.stack(steps)

    for tokens in kernel.token_counts():
        x = torch.zeros(tokens, 2048, dtype=torch.bfloat16, device=device)
        graph, replayed = capture(functools.partial(chain, x), device)
        for _ in range(10):
            x.normal_()
            graph.replay()
            assert torch.equal(replayed, chain(x, torch.cuda.synchronize))
        assert_product(replayed[-1].cpu(), replayed[-2].cpu(), dense, None)


def test_an_old_gpu_gets_only_vllms_kernels(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (7, 5))
    assert cuda.kernels(torch.device("cuda")) == [Vllm]


def at_the_end(tail, rows):
    """Return a matrix of which only the last rows are ever touched, so it takes little memory."""
    whole = tail.new_empty((rows, tail.shape[1]))
    whole[-len(tail) :] = tail
    return whole


@pytest.mark.parametrize("scheme", [INT4, FP8], ids=str)
def test_last_tile_of_a_matmul_beyond_two_gigabytes(monkeypatch, scheme):
    (weight, dense), x = random_weight(scheme, 64, 512), torch.randn(1, 512).half()
    rows = 2**31 // weight.codes.shape[1] + 64
    monkeypatch.setattr(
        InterpreterBuilder,
        "set_grid_idx",
        lambda builder, *_: setattr(builder, "grid_idx", (rows // 64 - 1, 0, 0)),
    )
    out = x.new_empty((1, rows))
    operands = x, at_the_end(weight.codes, rows), at_the_end(weight.scales, rows), None, out
    with triton_host.interpreted():
        triton_code.matmul[1, 1](
            *operands, 1, rows, 512, scheme.group or 0, 16, 64, 128, 1, 512, False
        )
    assert_product(out[:, -64:], x, dense, None)


def through_vllms_selector():
    """The CPU's selector has a kernel for 4 bits, and none for 8."""
    schemes = INT4, Scheme(4, 64, zero_points=True), Scheme(8, 64)
    matmuls = [Matmul(scheme, 96, 128, torch.bfloat16, torch.float16) for scheme in schemes]
    torch.cpu._init_amx()  # As a worker does.
    outside = not Vllm.refusal(matmuls[0])
    with without_an_engine(torch.bfloat16):
        taken = [Vllm(matmul, CPU) for matmul in matmuls if not Vllm.refusal(matmul)]
        return outside, [(check(kernel).problem, kernel.variant(1)) for kernel in taken]


@pytest.mark.skipif(
    torch.backends.cpu.get_cpu_capability() != "AVX512" or torch.accelerator.is_available(),
    reason="it needs vLLM's int4 kernel for the CPU, which needs AVX-512",
)
def test_a_weight_is_handed_to_whichever_kernel_vllm_selects():
    outside, outcomes = in_process(through_vllms_selector, env={"VLLM_CPU_INT4_W4A8": "0"})
    assert not outside
    assert outcomes == [(None, "CPUWNA16LinearKernel")] * 2


def prepare_for_marlin(sign):
    from vllm.model_executor.kernels.linear.mixed_precision.marlin import MarlinLinearKernel
    from vllm.plugins import load_general_plugins

    prepared, layer = [], torch.nn.Module()
    MarlinLinearKernel.process_weights_after_loading = lambda _, layer: prepared.append(layer)
    load_general_plugins()
    layer.weight_scale = torch.nn.Parameter(torch.tensor([[1.0, sign]]))
    kernel = SimpleNamespace(config=SimpleNamespace(group_size=128))
    MarlinLinearKernel.process_weights_after_loading(kernel, layer)
    return len(prepared)


@pytest.mark.v0_30
def test_marlin_gets_no_negative_scale_with_int8_inputs():
    env = {"VLLM_MARLIN_INPUT_DTYPE": "int8"}
    assert in_process(prepare_for_marlin, -1) == in_process(prepare_for_marlin, 1, env=env) == 1
    with pytest.raises(EngineError, match=r"negative scales.*unset VLLM_MARLIN_INPUT_DTYPE"):
        in_process(prepare_for_marlin, -1, env=env)
