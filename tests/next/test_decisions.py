"""The decision routes beside vLLM's own, on the real app."""

import asyncio
import math
from types import SimpleNamespace

import pytest

from tests.support.engine import configured, in_process
from tests.support.heads import ids_of

ENV = {"VLLM_PLUGINS": "ext_ascend"}


class EngineDouble:
    """A test double that makes B three times as likely as any other token."""

    def __init__(self, config):
        from vllm.renderers import renderer_from_config

        self.vllm_config, self.model_config = config, config.model_config
        self.renderer, self.input_processor = renderer_from_config(config), None

    async def generate(self, prompt, params, request_id, **_):
        from vllm.logprobs import Logprob

        def step(tokens):
            return {t: Logprob(-1 if [t] == ids_of("B") else -1 - math.log(3)) for t in tokens}

        params.verify(self.model_config, None, None, None)
        ids, start = prompt["prompt_token_ids"], params.prompt_logprob_start
        scored = [] if start is None else [step([token]) for token in ids[start + 1 :]]
        yield SimpleNamespace(
            outputs=[SimpleNamespace(logprobs=[step(params.logprob_token_ids or ())])],
            prompt_logprobs=[None] * (len(ids) - len(scored)) + scored,
            num_cached_tokens=0,
        )


class HandlerDouble:
    """A test double of vLLM's handler for a model that it supports."""

    def __init__(self, models, strategy):
        from vllm.entrypoints.openai.decisions import strategies

        self.models, self.strategy = models, object.__new__(getattr(strategies, strategy))

    async def create_decision(self, request, _):
        return SimpleNamespace(model_dump=lambda: {"vllm": request.model})


def post(folder, calls, strategy, options):
    from fastapi.testclient import TestClient
    from vllm.entrypoints.common.cli_args import make_arg_parser
    from vllm.entrypoints.launchers.app import build_app
    from vllm.entrypoints.openai.models.protocol import BaseModelPath
    from vllm.entrypoints.openai.models.serving import OpenAIServingModels
    from vllm.plugins.endpoint_plugins.interface import init_endpoint_plugins_state
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    with configured(folder, max_model_len=1024, **options) as config:
        args = make_arg_parser(FlexibleArgumentParser()).parse_args([])
        app = build_app(args, ("generate",), config.model_config)
        app.state.engine_client = engine = EngineDouble(config)
        models = OpenAIServingModels(engine, [BaseModelPath("tiny", str(folder))])
        app.state.openai_serving_models = models
        app.state.serving_structured_decisions = strategy and HandlerDouble(models, strategy)
        asyncio.run(init_endpoint_plugins_state(engine, app.state, args))
        client = TestClient(app)
        replies = [client.post(path, json=body) for path, body in calls]
        return [reply.json() for reply in (*replies, client.get("/v1/models"))]


def systemone(count, **more):
    question = {"type": "choice", "criteria": dict.fromkeys(map(str, range(count)))}
    return "/v1/systemone", {
        "model": "jev-latest",
        "state": "?",
        "questions": {"q": question},
    } | more


def test_a_compact_head_is_always_ours(tiny):
    calls = [("/v1/choice", {"question": "?", "options": o}) for o in (["x", "y"], ["x"])]
    options = {"hf_overrides": {"ext_ascend": {"labels": True}}}
    good, bad, ours, _ = in_process(
        post, tiny("llama"), [*calls, systemone(2)], "SlotLMStrategy", options, env=ENV
    )
    assert [option["probability"] for option in good["options"]] == pytest.approx([0.25, 0.75])
    assert (bad["error"]["code"], bad["error"]["param"]) == (400, "options")
    assert ours["answers"]["q"]["probabilities"] == pytest.approx({"0": 0.5, "1": 0.5})


@pytest.mark.parametrize(
    ("strategy", "vllms"),
    [
        (None, [False, False, False, False, False]),
        ("NextTokenStrategy", [False, False, False, True, True]),
        ("SlotLMStrategy", [True, True, False, True, True]),  # For a model that was trained on it.
    ],
)
def test_who_answers_does_not_depend_on_the_number_of_options(tiny, strategy, vllms):
    predicate = {"input": "?", "questions": [{"type": "predicate", "instructions": "?"}]}
    calls = [systemone(2), systemone(27), systemone(2, method="text"), systemone(2, method="vllm")]
    calls += [systemone(2, chat_template_kwargs={"a": 1}), ("/v1/decisions", predicate)]
    *replies, other, listed = in_process(post, tiny("llama"), calls, strategy, {}, env=ENV)
    assert [reply == {"vllm": "tiny"} for reply in replies] == vllms
    for reply, theirs in zip(replies[:3], vllms, strict=False):
        assert theirs or reply["answers"]["q"]["method"] == "text"
    assert other["answers"][0]["probability"] == pytest.approx(0.5)
    assert listed["data"][0]["id"] == listed["models"][0]["name"] == "tiny"
