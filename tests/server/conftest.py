import json

import pytest
import requests

from tests.server.expected import fit_endings, save_fitted_head
from tests.support.server import forked_server


@pytest.fixture(scope="package")
def folder(tiny):
    return tiny("llama", quantized=True)


def client(folder, scratch, *options):
    options = ("--dtype", "float32", "--api-key", "sesame", "--served-model-name", "tiny", *options)
    key = {"Authorization": "Bearer sesame"}
    with forked_server(folder, scratch / "log", *options) as url:

        def post(body, route="/v1/choice", headers=key):
            return requests.post(url + route, json=body, headers=headers, timeout=120)

        def send(data, route="/v1/choice", **headers):
            headers = key | {"Content-Type": "application/json"} | headers
            return requests.post(url + route, data=data, headers=headers, timeout=120)

        post.url, post.send, post.log = url, send, scratch / "log"
        post.first_metrics = requests.get(f"{url}/metrics", timeout=60).text
        yield post
        assert requests.get(f"{url}/health", timeout=60).ok


@pytest.fixture(scope="package")
def compact(folder, tmp_path_factory):
    yield from client(folder, tmp_path_factory.mktemp("server"), "--choice")


@pytest.fixture(scope="package")
def heads(tiny, tmp_path_factory):
    """Fitted on the dense model, and served on its quantized copy."""
    scratch = tmp_path_factory.mktemp("heads")
    save_fitted_head(scratch / "many")
    prompt = ["--prompt", "{question} {text}", "--question", "Which <|im_end|> ending?"]
    return {
        "many": scratch / "many",
        "ending": fit_endings(tiny("llama"), tmp_path_factory.mktemp("heads"), *prompt),
        "topic": fit_endings(tiny("llama"), tmp_path_factory.mktemp("heads")),
    }


@pytest.fixture(scope="package")
def full(folder, heads, tmp_path_factory):
    overrides = json.dumps({"ext_ascend": {"heads": heads}}, default=str)
    options = ["--block-size", "32", "--num-gpu-blocks-override", "64", "--hf-overrides", overrides]
    yield from client(folder, tmp_path_factory.mktemp("server"), *options)


@pytest.fixture(scope="package")
def fitted(folder, tmp_path_factory):
    scratch = tmp_path_factory.mktemp("server")
    overrides = json.dumps(save_fitted_head(scratch / "head"))
    yield from client(folder, scratch, "--hf-overrides", overrides)
