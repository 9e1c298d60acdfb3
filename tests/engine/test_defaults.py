"""An engine with vLLM's own defaults, where every other test sets its memory and its limits."""

import pytest

from tests.layers.test_floats import ROUNDED
from tests.layers.test_int8_setting import INT8
from tests.support import gpu_engine, oracle
from tests.support.decoding import assert_decodes_like, decode
from tests.support.engine import engines, in_process, never_compile


def decode_by_default(folder):
    from vllm import LLM

    never_compile()
    return decode(LLM(str(folder), enforce_eager=True, max_logprobs=-1, **INT8))


@pytest.mark.parametrize("on", engines("A2", "cuda", "npu"))
def test_converted_weights_need_no_other_option(tiny, on):
    gpu_engine.needs_a_real_one(on, "a CPU's cache would take most of the machine's memory")
    decoded = in_process(decode_by_default, tiny("llama"), on=on)
    assert_decodes_like(decoded, oracle.transformers_model(tiny("llama")), ROUNDED)
