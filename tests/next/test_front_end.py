"""The request guard, and WeMM's input on the real renderers."""

import pytest

from tests.next import stock
from tests.support import wemm
from tests.support.engine import EngineError

LABELS = {"hf_overrides": {"ext_ascend": {"labels": True}}}


def ask_for_prompt_logprobs(platform, folder):
    from vllm import SamplingParams

    with platform.configured(folder, **LABELS) as config:
        SamplingParams(prompt_logprobs=1).verify(config.model_config, None, None, None)


def test_request_guard(tiny):
    with pytest.raises(EngineError, match="has a compact head"):
        stock.run(ask_for_prompt_logprobs, tiny("llama"))


def render(platform, folder, text):
    from vllm.renderers import ChatParams, renderer_from_config

    with platform.configured(folder, runner="pooling", quantization="fp8_int4") as config:
        renderer = renderer_from_config(config)
        image = {"prompt": wemm.IMAGE_TAG, "multi_modal_data": {"image": wemm.IMAGE}}
        params = ChatParams(chat_template_kwargs={"tokenize": False})
        _, chat = renderer.render_chat([[{"role": "user", "content": text}]], params)
        inputs = [*chat, *renderer.render_cmpl([{"prompt": text}, image])]
        return [list(prompt["prompt_token_ids"]) for prompt in inputs]


def test_wemm_input(published):
    cases = [wemm.CASES[name] for name in ("text", "text", "image")]
    expected = [wemm.process(published, [case]).input_ids[0].tolist() for case in cases]
    assert stock.run(render, published, cases[0][0].strip()) == expected
