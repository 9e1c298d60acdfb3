"""The lint that keeps the private names of vLLM declared."""

import pytest

from scripts.lint_boundary import faults


@pytest.mark.parametrize(
    ("source", "name"),
    [
        ("runner._step()", "_step"),
        ("self._runner = 1; self._runner._state = 2", "_state"),
        ("self._inherited()", "_inherited"),
        ("getattr(runner, '_state', None)", "_state"),
        ("wrap(runner, 'sample', ours)", "sample"),
        ("rebound(upstream, Layer=Ours)", "Layer"),
        ("from vllm.config import _helper", "_helper"),
        ("from vllm_ascend._310p.ops import linear", "_310p"),
        ("import vllm._custom_ops", "_custom_ops"),
    ],
)
def test_a_use_needs_a_declaration_for_its_own_module(source, name):
    sources = {"head.rows": source, "head.file": name.join("''")}
    assert not list(faults(sources, {"head.rows": {name}}))
    assert list(faults(sources, {"head.file": {name}})) == [
        f"head.rows, line 1, uses {name}, which no feature declares"
    ]


def test_our_own_names_and_torchs_need_none():
    source = "def _mine(): ...\nother._mine(); torch.cpu._init_amx(); layer._parameters; x.__dict__"
    assert not list(faults({"head.rows": source}, {}))


def test_a_declaration_goes_with_its_use():
    (fault,) = faults({"head.rows": "pass"}, {"head.rows": {"_step"}})
    assert "no longer uses _step" in fault
