"""WeMM and `fp8_int4` on the newest Transformers, and WeMM's requests on vLLM 0.35."""

from types import SimpleNamespace

import pytest

from tests.layers.test_transformers import test_backbone_alone, test_logits_and_saving  # noqa: F401
from tests.next import stock
from tests.support import wemm
from tests.support.engine import EngineError
from tests.wemm.conftest import expected  # noqa: F401
from tests.wemm.test_encode import model, test_in_order, test_instruction  # noqa: F401


def graphs_on_cuda(platform, folder):
    from vllm.config import vllm as module

    overrides = {"architectures": ["WeMMEmbedding"]}
    with platform.configured(folder, runner="pooling", hf_overrides=overrides) as config:
        module.default_breakable_cudagraph_architectures = lambda: module._QWEN3_5_ARCHITECTURES
        return config.model_config.architecture, config._uses_breakable_cudagraph_by_default()


def test_its_own_name_keeps_the_graphs_of_its_backbone(dense):
    assert stock.run(graphs_on_cuda, dense) == ("WeMMEmbedding", True)


def render(platform, folder, body):
    from vllm.entrypoints.pooling.embed.io_processor import EmbedIOProcessor
    from vllm.entrypoints.pooling.embed.protocol import EmbeddingCompletionRequest
    from vllm.renderers import renderer_from_config

    template = SimpleNamespace(
        chat_template=None,
        chat_template_content_format="auto",
        trust_request_chat_template=False,
        default_chat_template_kwargs=None,
    )
    with platform.configured(folder, runner="pooling", quantization="fp8_int4") as config:
        processor = EmbedIOProcessor(config, renderer_from_config(config), template)
        request = EmbeddingCompletionRequest(**body)
        unset = dict.fromkeys(("lora_request", "priorities", "prompt_extras"))
        context = SimpleNamespace(
            request=request, pooling_params=request.to_pooling_params(), **unset
        )
        inputs = processor.get_request_factory_online(context)
        return [list(processor.render(item)["prompts"]["prompt_token_ids"]) for item in inputs]


def test_requests(published):
    case = wemm.CASES["text"]
    body = {"input": [case[0].strip()], "instruction": "Find it."}
    ids = wemm.process(published, [case], "Find it.").input_ids.tolist()
    assert stock.run(render, published, body) == ids
    with pytest.raises(EngineError, match=r"input\[1\]: the input is empty"):
        stock.run(render, published, {"input": ["a", ""]})
