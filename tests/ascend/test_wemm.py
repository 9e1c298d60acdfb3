"""WeMM's vectors for text, images and video."""

import pytest

from tests.ascend.checks import case, methods, on_devices
from tests.support import wemm
from tests.support.engine import run_engine
from tests.wemm.test_engine import PUBLISHED, embed


def embed_and_look(llm):
    return embed(llm), llm.apply_model(methods)[0]


@pytest.mark.parametrize(
    ("on", "options"),
    [
        case("A2", graphs=True),
        case("A2", tensor_parallel_size=2, dtype="bfloat16"),
        case("950"),
        case("310P"),
        *on_devices(),
        *on_devices(graphs=True),
    ],
)
def test_as_published(published, expected, on, options):
    vectors, layers = run_engine(
        embed_and_look, published, on=on, max_model_len=256, **PUBLISHED, **options
    )
    wemm.assert_close(vectors, expected, cosine=0.999)
    for name in (
        "language_model.model.embed_tokens",
        "language_model.model.layers.0.linear_attn.in_proj_qkvz",
        "visual.blocks.0.attn.qkv",
    ):
        assert layers[name][1] == "ours"
