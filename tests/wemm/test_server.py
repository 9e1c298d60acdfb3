"""`vllm-ext-ascend serve DIR` on the published layout, through the OpenAI client."""

import base64
import io

import openai
import pytest
import requests
import torch
import transformers
from openai.types import CreateEmbeddingResponse
from PIL import Image

from tests.support import wemm
from tests.support.server import error_message, forked_server
from vllm_ext_ascend import WeMMEmbedding

TEXT = "A red square on white."
LONG = wemm.CASES["long text"][0][1:]


@pytest.fixture(scope="module")
def url(published, tmp_path_factory):
    log = tmp_path_factory.mktemp("server") / "log"
    with forked_server(published, log, "--served-model-name", "wemm") as url:
        yield url
        assert requests.get(f"{url}/health", timeout=60).ok


@pytest.fixture(scope="module")
def client(url):
    return openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0)


def vectors(reply):
    return torch.tensor([item.embedding for item in reply.data])


def chat(client, *content, **options):
    body = {"model": "wemm", "messages": [{"role": "user", "content": list(content)}], **options}
    return client.post("/embeddings", cast_to=CreateEmbeddingResponse, body=body)


def encoded(image):
    data = io.BytesIO()
    image.save(data, "PNG")
    return base64.b64encode(data.getvalue()).decode()


def text(value):
    return {"type": "text", "text": value}


def image(data=None):
    address = f"data:image/png;base64,{data or encoded(wemm.IMAGE)}"
    return {"type": "image_url", "image_url": {"url": address}}


def video():
    frames = ",".join(encoded(Image.fromarray(frame)) for frame in wemm.VIDEO)
    return {"type": "video_url", "video_url": {"url": f"data:video/jpeg;base64,{frames}"}}


def test_text_batch(client, expected):
    wemm.assert_close(
        vectors(client.embeddings.create(model="wemm", input=[TEXT, LONG])), expected[:2]
    )


@pytest.mark.v0_30  # Later releases take media_io_kwargs only from the server's own options.
def test_media_and_mixtures(client, expected):
    timing = {"media_io_kwargs": {"video": {"fps": 2.0}}}
    replies = [
        chat(client, image()),
        chat(client, image(), text("What is this?")),
        chat(client, video(), **timing),
        chat(client, text("Compare "), image(), text(" with "), video(), text("."), **timing),
    ]
    wemm.assert_close(torch.cat([vectors(reply) for reply in replies]), expected[2:])


def test_every_form_of_a_text_gives_one_vector(client, published):
    tokenizer = transformers.AutoTokenizer.from_pretrained(published)
    turn = f"<|im_start|>user\n{TEXT}<|im_end|>"
    forms = [TEXT, turn, f"{turn}<embedding>", tokenizer.encode(TEXT), tokenizer.encode(turn)]
    own = {"model_token_ids": True}
    replies = [client.embeddings.create(model="wemm", input=f, extra_body=own) for f in forms]
    replies += [chat(client, text(TEXT), add_special_tokens=flag) for flag in (False, True)]
    for reply in replies:
        assert reply.usage.prompt_tokens == len(tokenizer.encode(turn))
        torch.testing.assert_close(vectors(reply), vectors(replies[0]))


def test_embedding_in_the_text_stays_text(url):
    reply = requests.post(f"{url}/tokenize", json={"prompt": "a<embedding>"}, timeout=60)
    *body, last = reply.json()["tokens"]
    assert last not in body
    shown = requests.post(f"{url}/detokenize", json={"tokens": body}, timeout=60)
    assert shown.json()["prompt"] == "<|im_start|>user\na<embedding><|im_end|>"


@pytest.mark.parametrize(("side", "kept"), [(None, LONG[:12]), ("left", LONG[-12:])])
def test_truncation_cuts_only_the_text(client, published, side, kept):
    options = {"truncate_prompt_tokens": 20, "truncation_side": side}
    expected = wemm.expected_vectors(published, [(f"\n{kept}", {})])
    plain = client.embeddings.create(model="wemm", input=LONG, extra_body=options)
    for reply in (plain, chat(client, text(LONG), **options)):
        assert reply.usage.prompt_tokens == 20
        wemm.assert_close(vectors(reply), expected)


@pytest.mark.v0_30  # The host's double saves no state within so long a prompt.
def test_truncation_to_the_context(client):
    options = {"truncate_prompt_tokens": -1}
    reply = client.embeddings.create(model="wemm", input=LONG * 200, extra_body=options)
    assert reply.usage.prompt_tokens == 1024


def test_dimensions(client, expected):
    reply = client.embeddings.create(model="wemm", input=TEXT, dimensions=64)
    wemm.assert_close(vectors(reply), expected[:1, :64])


def test_score_uses_the_same_vectors(url, expected):
    reply = requests.post(f"{url}/score", json={"queries": TEXT, "documents": LONG}, timeout=60)
    cosine = float(expected[0] @ expected[1])
    assert reply.json()["data"][0]["score"] == pytest.approx(cosine, abs=0.02)


def test_instruction(url, client, published, expected):
    instructed = wemm.expected_vectors(published, [wemm.CASES["text"]], system="Find it.")
    assert instructed[0] @ expected[0] < 0.99
    option = {"instruction": "Find it."}
    for reply in (
        client.embeddings.create(model="wemm", input=TEXT, extra_body=option),
        chat(client, text(TEXT), chat_template_kwargs=option),
    ):
        wemm.assert_close(vectors(reply), instructed)
    pair = {"queries": TEXT, "documents": [TEXT, LONG]} | option
    scores = [item["score"] for item in requests.post(f"{url}/score", json=pair).json()["data"]]
    assert scores == pytest.approx((expected[:2] @ instructed[0]).tolist(), abs=0.02)
    pair["documents"][1] = ""
    assert "documents[1]: " in error_message(requests.post(f"{url}/score", json=pair))


def test_truncation_keeps_the_instruction(client, published):
    options = {"instruction": "Find it.", "truncate_prompt_tokens": 37, "truncation_side": "left"}
    reply = client.embeddings.create(model="wemm", input=LONG, extra_body=options)
    expected = wemm.expected_vectors(published, [(f"\n{LONG[-12:]}", {})], system="Find it.")
    wemm.assert_close(vectors(reply), expected)


def test_encode_gives_the_served_vectors_for_files(client, published, tmp_path):
    model = WeMMEmbedding.from_pretrained(published, dtype="float32")
    for path in wemm.save_media(tmp_path):
        kind = "video" if path.suffix == ".mp4" else "image"
        data = (
            f"data:{kind}/{path.suffix[1:]};base64,{base64.b64encode(path.read_bytes()).decode()}"
        )
        served = chat(client, {"type": f"{kind}_url", f"{kind}_url": {"url": data}}, text("Hm."))
        wemm.assert_close(model.encode([{"text": "Hm.", kind: path}]), vectors(served))
    served = chat(client, video())
    wemm.assert_close(model.encode([{"video": wemm.VIDEO}]), vectors(served))


def message(*content):
    return {"messages": [{"role": "user", "content": list(content)}]}


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({"input": ""}, "input is empty"),
        ({"input": [TEXT, TEXT, " "]}, "input[2]: the input is empty"),
        ({"input": [TEXT, LONG * 9]}, "input[1]: This model's maximum context length"),
        ({"input": TEXT, "instruction": 3}, "instruction must be a string"),
        ({"input": "", "instruction": "Find it."}, "input is empty"),
        ({"input": []}, "at least one"),
        (message(text(" ")), "input is empty"),
        (message(image("bm90IGFuIGltYWdl")), "image"),
        (message(image(encoded(wemm.IMAGE)[:200])), "image"),
        ({"input": TEXT, "dimensions": 100}, "[64, 128]"),
        ({"input": LONG * 9}, "maximum context length"),
        ({"input": [999], "model_token_ids": True}, "tokenizer lacks"),
        ({"input": [40, 41]}, "check_embedding_ctx_length=False"),
        ({"input": [[40], [41]], "model_token_ids": False}, "another tokenizer's"),
        ({"input": "<|im_start|>user\nHalf a turn"}, "whole turns"),
        ({"input": wemm.IMAGE_TAG}, "no image or video"),
        ({"input": TEXT, "truncate_prompt_tokens": 8}, "at least 9 tokens"),
        (message(image(), text(LONG)) | {"truncate_prompt_tokens": 20}, "cannot be truncated"),
    ],
)
def test_bad_request(url, body, cause):
    assert cause in error_message(requests.post(f"{url}/v1/embeddings", json=body, timeout=60))
