"""One engine on the test double of an H100. `make test-gpu-double` runs the others."""

from tests.layers.test_floats import ROUNDED
from tests.layers.test_int8_setting import INT8
from tests.support import gpu_engine, oracle
from tests.support.decoding import assert_decodes_like, decode
from tests.support.engine import run_engine


def test_int8_takes_cutlass_for_linears_and_humming_for_experts(tiny, capsys):
    folder = tiny("deepseek_v3")
    decoded = run_engine(decode, folder, on="cuda", env={gpu_engine.VARIABLE: "1"}, **INT8)
    assert_decodes_like(decoded, oracle.transformers_model(folder), ROUNDED)
    log = capsys.readouterr().out
    assert "on the humming_cutlass kernel" in log
    assert "vLLM's Humming kernel" in log
    assert "failed its check" not in log
