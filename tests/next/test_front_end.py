"""The route, the request guard and WeMM's input, on the real app and renderers."""

import asyncio
from types import SimpleNamespace

import pytest

from tests.next import stock
from tests.support import wemm
from tests.support.engine import EngineError
from tests.support.heads import ids_of

LABELS = {"hf_overrides": {"ext_ascend": {"labels": True}}}


class EngineDouble:
    """A test double that makes B three times as likely as any other label."""

    def __init__(self, config):
        from vllm.renderers import renderer_from_config

        self.model_config, self.renderer = config.model_config, renderer_from_config(config)

    async def generate(self, prompt, params, request_id):
        from vllm.logprobs import Logprob

        params.verify(self.model_config, None, None, None)
        scores = {
            t: Logprob(0 if [t] == ids_of("B") else -1.0986123) for t in params.logprob_token_ids
        }
        yield SimpleNamespace(outputs=[SimpleNamespace(logprobs=[scores])])


def post_choices(platform, folder, bodies):
    from fastapi.testclient import TestClient
    from vllm.entrypoints.common.cli_args import make_arg_parser
    from vllm.entrypoints.launchers.app import build_app
    from vllm.plugins.endpoint_plugins.interface import init_endpoint_plugins_state
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    with platform.configured(folder, **LABELS) as config:
        args = make_arg_parser(FlexibleArgumentParser()).parse_args([])
        app = build_app(args, ("generate",), config.model_config)
        app.state.engine_client = engine = EngineDouble(config)
        asyncio.run(init_endpoint_plugins_state(engine, app.state, args))
        replies = [TestClient(app).post("/v1/choice", json=body) for body in bodies]
        return [(reply.status_code, reply.json()) for reply in replies]


def test_choice(tiny):
    bodies = [{"question": "?", "options": options} for options in (["x", "y"], ["x"])]
    good, bad = stock.run(post_choices, tiny("llama"), bodies, env={"VLLM_PLUGINS": "ext_ascend"})
    assert [option["probability"] for option in good[1]["options"]] == pytest.approx([0.25, 0.75])
    assert (bad[0], bad[1]["error"]["param"]) == (400, "options")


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
