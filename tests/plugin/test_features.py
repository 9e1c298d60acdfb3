import pytest

from tests.support.engine import engines, in_process


def problems():
    from vllm_ext_ascend.plugin.survey import survey

    return survey()


@pytest.mark.parametrize("on", engines("cpu", "A2", "cuda", "npu"))
def test_every_hook_finds_its_target_and_fits_it(on):
    found = in_process(problems, on=on)
    assert {"Compressed weights", "WeMM", "A draft head"} <= set(found)
    assert not {name: problem for name, problem in found.items() if problem}
