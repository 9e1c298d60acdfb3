import json

import pytest
import requests

from tests.cli.conftest import cli  # noqa: F401
from tests.server.expected import fit_endings, save_fitted_head
from tests.support.server import forked_server, until

ASKING = ["--prompt", "{question} {text}", "--question", "Which <|im_end|> ending?"]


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
        post.remote = "--url", url, "--api-key", "sesame"
        post.get = lambda route: requests.get(url + route, headers=key, timeout=60)
        post.heads = lambda: {each["name"]: each for each in post.get("/v1/heads").json()["data"]}
        post.first_metrics = post.get("/metrics").text
        yield post
        assert requests.get(f"{url}/health", timeout=60).ok


@pytest.fixture(scope="package")
def compact(folder, tmp_path_factory):
    yield from client(folder, tmp_path_factory.mktemp("server"), "--choice")


@pytest.fixture(scope="package")
def dense_head(tiny, tmp_path_factory):
    """Fitted by an engine of the command's own."""
    head = tmp_path_factory.mktemp("head") / "ending.head"
    return fit_endings(tiny("llama"), head, *ASKING, "--dtype", "float32")


@pytest.fixture(scope="package")
def watched(tmp_path_factory):
    """The folder of fitted heads that `full` serves."""
    save_fitted_head((path := tmp_path_factory.mktemp("heads")) / "many.safetensors")
    return path


@pytest.fixture(scope="package")
def full(folder, watched, tmp_path_factory):
    overrides = json.dumps({"ext_ascend": {"heads": str(watched), "allow_fitting": True}})
    options = ["--block-size", "32", "--num-gpu-blocks-override", "64", "--hf-overrides", overrides]
    yield from client(folder, tmp_path_factory.mktemp("server"), *options)


@pytest.fixture(scope="package")
def heads(full, watched):
    """Fitted through the server, into its folder."""
    files = {name: watched / f"{name}.safetensors" for name in ("ending", "topic")}
    fit_endings("tiny", files["ending"], *full.remote, *ASKING)
    fit_endings("tiny", files["topic"], *full.remote)
    until(lambda: full.heads().keys() >= files.keys())
    return files


@pytest.fixture(scope="package")
def fitted(folder, tmp_path_factory):
    scratch = tmp_path_factory.mktemp("server")
    overrides = json.dumps(save_fitted_head(scratch / "head"))
    yield from client(folder, scratch, "--hf-overrides", overrides)
