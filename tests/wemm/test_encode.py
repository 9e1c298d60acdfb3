"""`WeMMEmbedding.encode`, and the module for Sentence Transformers."""

import numpy as np
import pytest
import torch

from tests.support import wemm
from vllm_ext_ascend import WeMMEmbedding
from vllm_ext_ascend.errors import InputError

EXACT = 0.99999
TEXT, LONG = (wemm.CASES[name][0][1:] for name in ("text", "long text"))
INPUTS = [
    TEXT,
    {"text": LONG, "image": None},
    wemm.IMAGE,
    {"text": "What is this?", "image": np.asarray(wemm.IMAGE)},
    {"video": list(wemm.VIDEO), "fps": 2},
    {"text": wemm.CASES["all"][0][1:], "image": [wemm.IMAGE], "video": wemm.VIDEO, "fps": 2},
]


@pytest.fixture(scope="module")
def model(published):
    return WeMMEmbedding.from_pretrained(published, dtype=torch.float32)


@pytest.mark.parametrize("batch_size", [1, 4])
def test_in_order(model, expected, batch_size, capsys):
    wemm.assert_close(model.encode(iter(INPUTS), batch_size=batch_size), expected, EXACT)
    assert "6/6" in capsys.readouterr().err


def test_dimensions_one_input_and_none(model, expected):
    wemm.assert_close(model.encode(TEXT, dimensions=64)[None], expected[:1, :64], EXACT)
    assert model.encode([], dimensions=64).shape == (0, 64)


def test_instruction(model, published):
    instructed = wemm.expected_vectors(published, wemm.CASES.values(), system="Find it.")
    wemm.assert_close(model.encode(INPUTS, instruction="Find it."), instructed, EXACT)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (" ", "the input is empty"),
        ({}, "the input is empty"),
        (3, "give a string or a dict"),
        ({"txt": "a"}, "'txt' is unknown"),
        ({"image": "absent.png"}, "absent.png is not a file"),
        ({"image": __file__}, "cannot read the image"),
        ({"image": torch.zeros(3, 32, 32)}, "cannot read the image .it holds float32"),
        ({"video": __file__}, "cannot read .* as a video"),
        ({"video": []}, "a video must be"),
        ({"text": wemm.IMAGE_TAG * 2, "image": wemm.IMAGE}, "the text must mark a place"),
        ("a" * 40000, "it has 40008 tokens"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else None,
)
def test_bad_input_is_named(model, given, message):
    with pytest.raises(InputError, match=rf"inputs\[1\]: {message}"):
        model.encode([TEXT, given])


@pytest.mark.parametrize("option", [{"dimensions": 100}, {"batch_size": 0}])
def test_bad_option(model, option):
    with pytest.raises(InputError, match=f"{next(iter(option))} is"):
        model.encode([TEXT], **option)


def test_sentence_transformers(published, expected, tmp_path):
    from sentence_transformers import SentenceTransformer

    from vllm_ext_ascend import WeMMModule

    built = SentenceTransformer(modules=[WeMMModule.load(published)], device="cpu")
    inputs = [TEXT, LONG, wemm.IMAGE, {"text": "What is this?", "image": wemm.IMAGE}]
    wemm.assert_close(built.encode(inputs), expected[:4])
    built.save(str(tmp_path), create_model_card=False)
    loaded = SentenceTransformer(
        str(tmp_path), device="cpu", trust_remote_code=True, model_kwargs={"dtype": "float32"}
    )
    assert loaded.get_embedding_dimension() == 128
    wemm.assert_close(loaded.encode(inputs), expected[:4], EXACT)
    instructed = wemm.expected_vectors(published, [wemm.CASES["text"]], system="Find it.")
    wemm.assert_close(loaded.encode([TEXT], prompt="Find it."), instructed, EXACT)
