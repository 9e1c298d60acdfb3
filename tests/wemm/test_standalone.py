"""The Transformers class."""

import shutil
import subprocess
import sys

import pytest
import torch

from tests.support import models, oracle, wemm
from vllm_ext_ascend import WeMMEmbedding
from vllm_ext_ascend.errors import InputError

CASES = list(wemm.CASES.values())
EXACT = 0.99999


@pytest.fixture(scope="module")
def model(published):
    return WeMMEmbedding.from_pretrained(published, dtype=torch.float32)


def embed_all(model, folder, side="right"):
    return model.embedding(**wemm.process(folder, CASES, padding=True, padding_side=side))


def test_the_cases_are_told_apart(expected):
    assert (expected @ expected.T - torch.eye(len(CASES))).max() < 0.99


def test_quantize_gives_the_published_layout(published):
    tensors = oracle.stored_tensors(published)
    text, vision = "model.language_model", "model.visual"
    fp8, delta_net = torch.float8_e4m3fn, f"{text}.layers.0.linear_attn"
    for module, dtype, scale in [
        (f"{text}.embed_tokens", fp8, (models.VOCAB, 1)),
        *((f"{delta_net}.in_proj_{part}", fp8, ()) for part in ("qkv", "z", "a", "b")),
        (f"{text}.layers.1.self_attn.k_proj", fp8, ()),
        (f"{text}.layers.1.mlp.down_proj", fp8, ()),
        (f"{text}.layers.1.mlp.up_proj", torch.uint8, (192, 8)),
        (f"{vision}.blocks.0.attn.qkv", torch.uint8, (192, 4)),
        (f"{vision}.merger.linear_fc2", torch.uint8, (128, 16)),
    ]:
        assert tensors[f"{module}.weight"].dtype == dtype
        assert tensors[f"{module}.weight_scale"].shape == scale
    assert tensors[f"{vision}.pos_embed.weight"].dtype == torch.bfloat16
    scales = {float(tensors[f"{delta_net}.in_proj_{p}.weight_scale"]) for p in ("qkv", "z", *"ab")}
    assert len(scales) == 4


@pytest.mark.parametrize("side", ["left", "right"])
def test_mixed_batch(model, published, expected, side):
    wemm.assert_close(embed_all(model, published, side), expected, EXACT)


def test_alone_and_left_padded(model, published, expected):
    for case, vector in zip(CASES, expected, strict=True):
        options = {"padding": "max_length", "max_length": 160, "padding_side": "left"}
        inputs = wemm.process(published, [case], **options)
        del inputs["mm_token_type_ids"]
        wemm.assert_close(model.embedding(**inputs), vector[None], EXACT)


def test_casts_and_moves_leave_the_weights_compressed(published, expected):
    model = WeMMEmbedding.from_pretrained(published)
    buffers = {name: tensor.clone() for name, tensor in model.named_buffers() if "weight" in name}
    for dtype in (torch.bfloat16, torch.float16, torch.float32):
        assert model.to(dtype).to("cpu").dtype == dtype
        wemm.assert_close(embed_all(model, published), expected)
    torch.testing.assert_close({n: model.get_buffer(n) for n in buffers}, buffers, atol=0, rtol=0)
    assert all(tensor.is_meta for tensor in model.to("meta").buffers())


@pytest.mark.parametrize(
    "device", [pytest.param(name, marks=getattr(pytest.mark, name)) for name in ("cuda", "npu")]
)
def test_on_a_device(published, expected, device):
    model = WeMMEmbedding.from_pretrained(published).to(device)
    wemm.assert_close(embed_all(model, published).cpu(), expected)


def test_saving_keeps_the_published_tensors(published, tmp_path):
    WeMMEmbedding.from_pretrained(published).save_pretrained(tmp_path)
    saved, original = oracle.stored_tensors(tmp_path), oracle.stored_tensors(published)
    torch.testing.assert_close(saved, original, atol=0, rtol=0)


def test_it_imports_no_vllm(published):
    code = (
        "import sys, torch; sys.modules['vllm'] = None; from vllm_ext_ascend import WeMMEmbedding;"
        "print(WeMMEmbedding.from_pretrained(sys.argv[1]).embedding(torch.tensor([[1, 9]])).shape)"
    )
    assert "[1, 128]" in subprocess.check_output([sys.executable, "-c", code, published], text=True)


@pytest.mark.parametrize(
    ("ids", "mask", "message"),
    [
        ([[]], [[]], "non-empty"),
        ([[8, 9], [8, 9]], [[1, 1], [0, 0]], "all zero in row 1"),
        ([[8, 9]], [[1]], "not the shape of input_ids"),
        ([[8, 300]], [[1, 1]], "outside the vocabulary"),
        ([[3, 5, 4]], [[1, 1, 1]], "pixel_values is missing"),
    ],
)
def test_bad_input(model, ids, mask, message):
    with pytest.raises(InputError, match=message):
        model.embedding(torch.tensor(ids), torch.tensor(mask))


FC = "model.visual.blocks.1.mlp.linear_fc1"
DAMAGE = {
    f"{FC}.bias is missing": lambda t: t.pop(f"{FC}.bias"),
    f"{FC}.zeros is surplus": lambda t: t.update({f"{FC}.zeros": torch.zeros(3)}),
    f"{FC}.weight_scale.*group size of 64": lambda t: t.update(
        {f"{FC}.weight_scale": t[f"{FC}.weight_scale"][:, :1]}
    ),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_damaged_checkpoint(published, tmp_path, message):
    folder = shutil.copytree(published, tmp_path / "model")
    models.edit_tensors(folder, DAMAGE[message])
    with pytest.raises(InputError, match=message):
        WeMMEmbedding.from_pretrained(folder)
