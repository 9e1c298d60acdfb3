"""What the conformance suite cannot show of the Triton kernels with no GPU."""

import types

import pytest
import torch

pytest.importorskip("triton")

from triton.runtime.interpreter import InterpreterBuilder

from tests.ops.cases import KINDS, assert_product, dense, random_case
from tests.support import triton_host
from vllm_ext_ascend.ops import cuda, cuda_kernels
from vllm_ext_ascend.ops.formats import Form

ROUTES = {str(route): route for route in cuda.routes_of(processors=132)}


@pytest.mark.parametrize(
    ("capability", "dtype", "columns"),
    [
        *((capability, torch.bfloat16, 2048) for capability in (80, 90, 100)),
        (80, torch.float16, 4304),
    ],
    ids=str,
)
def test_every_route_compiles(capability, dtype, columns):
    with triton_host.compiled_for(capability) as binaries:
        for route in ROUTES.values():
            x, weight, scale, bias = random_case(1, 256, columns, route.form is Form.INT4, dtype)
            if route.form is Form.TABLE:
                route.run(torch.tensor([1]), weight, scale, dtype)
            else:
                route.run(x, weight, scale, bias if dtype == torch.float16 else None)
    assert {binary.name for binary in binaries} == {"product", "add_parts", "expand"}
    for binary in binaries:
        assert binary.asm["cubin"].startswith(b"\x7fELF")
        assert f".target sm_{capability}" in binary.asm["ptx"]
        assert ("mma" in binary.asm["ptx"]) == (binary.name == "product")
        assert "e4m3" not in binary.asm["ptx"]
        assert binary.metadata.shared <= 99 * 1024


def test_a_new_token_count_compiles_nothing():
    x, *matrix = random_case(16, 256, 2048, True, torch.bfloat16)[:3]
    with triton_host.compiled_for(90) as binaries:
        for tokens in (1, 3, 16):
            ROUTES["int4 split"].run(x[:tokens], *matrix, None)
    assert len({binary.hash for binary in binaries}) == 2


def test_an_old_gpu_is_named(monkeypatch):
    gpu = types.SimpleNamespace(name="Tesla T4", major=7, minor=5)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: gpu)
    with pytest.raises(RuntimeError, match="sm_80 or later, and Tesla T4 is sm_75"):
        cuda.routes(torch.device("cuda"))


def at_the_end(tail, rows):
    """Return a matrix of which only the last rows are ever touched, so it takes little memory."""
    whole = tail.new_empty((rows, tail.shape[1]))
    whole[-len(tail) :] = tail
    return whole


def test_gather_beyond_two_gigabytes():
    _, weight, scale, _ = random_case(0, 2, 512, False, torch.float32)
    rows = 2**22 + 2
    ids = torch.tensor([rows - 2, rows - 1, rows, -1], dtype=torch.int32)
    with triton_host.interpreted():
        result = ROUTES["FP8 embedding gather"].run(
            ids, at_the_end(weight, rows), at_the_end(scale, rows), torch.float32
        )
    assert torch.equal(result[:2].double(), dense(weight, scale, False))
    assert result[2:].isnan().all()


@KINDS
def test_last_tile_of_a_product_beyond_two_gigabytes(monkeypatch, int4):
    x, weight, scale, _ = random_case(1, 64, 512, int4, torch.float16)
    rows = 2**31 // weight.shape[1] + 64
    monkeypatch.setattr(
        InterpreterBuilder,
        "set_grid_idx",
        lambda builder, *_: setattr(builder, "grid_idx", (rows // 64 - 1, 0, 0)),
    )
    out = x.new_empty((1, rows))
    operands = x, at_the_end(weight, rows), at_the_end(scale, rows), None, out
    with triton_host.interpreted():
        cuda_kernels.product[1, 1](*operands, 1, rows, 512, int4, 16, 64, 128, 512)
    assert_product(out[:, -64:], x, dense(weight, scale, int4), None)
