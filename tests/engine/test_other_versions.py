"""A vLLM that the plugin does not support, played by this one under another number."""

import pytest
import torch

from tests.support.engine import EngineError, in_process, next_logits, run_engine, with_engine


def as_another_version(folder, options):
    import vllm_ext_ascend
    from vllm_ext_ascend.plugin import versions

    versions.vllm_line = lambda: "0.33"
    vllm_ext_ascend.register()
    return with_engine(next_logits, folder, **options)


def test_stock_models_work_after_one_warning(tiny, capsys):
    logits = in_process(as_another_version, tiny("llama"), {})
    assert capsys.readouterr().out.count("it supports vLLM 0.30 and 0.35 only") == 1
    assert torch.equal(logits, run_engine(next_logits, tiny("llama"), env={"VLLM_PLUGINS": ""}))


@pytest.mark.parametrize(
    ("quantized", "options"),
    [(True, {}), (False, {"hf_overrides": {"ext_ascend": {"labels": True}}})],
)
def test_features_stop(tiny, quantized, options):
    with pytest.raises(EngineError, match=r"on vLLM 0\.33; install vLLM 0\.30 or 0\.35"):
        in_process(as_another_version, tiny("llama", quantized), options)
