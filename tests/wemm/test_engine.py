"""WeMM through `vllm.LLM`."""

import gc
import shutil

import pytest
import torch

from tests.support import models, wemm
from tests.support.engine import EngineError, in_process, run_engine

PUBLISHED = {"runner": "pooling", "quantization": "fp8_int4"}
OPTIONS = {"dtype": "bfloat16", "max_model_len": 256}
TEXT = "A red square on white."


def prompt(text, media):
    if "video" in media:
        metadata = wemm.VIDEO_METADATA | {"do_sample_frames": False}
        media = media | {"video": (media["video"], metadata)}
    return {"prompt": text.removeprefix("\n"), **({"multi_modal_data": media} if media else {})}


def embed(llm, prompts=None):
    prompts = prompts or [prompt(*case) for case in wemm.CASES.values()]
    return torch.tensor([result.outputs.embedding for result in llm.embed(prompts, use_tqdm=False)])


def everything(llm):
    alone = torch.cat([embed(llm, [prompt(*case)]) for case in wemm.CASES.values()])
    # Every tensor in the process: a dense copy may hide where no module lists it.
    gc.unfreeze()
    gc.collect()
    tensors = [t for t in gc.get_objects() if type(t).__mro__.count(torch.Tensor) and not t.is_meta]
    shapes = {(320, 128), (384, 128), (128, 192), (1024, 128), (192, 64), (96, 64)}
    dense = [tuple(t.shape) for t in tensors if t.is_floating_point() and t.shape in shapes]
    assert any(t.dtype == torch.uint8 and t.shape == (320, 128) for t in tensors)
    return alone, embed(llm), dense


def test_as_published_alone_and_batched(published, expected):
    alone, batched, dense = run_engine(everything, published, **PUBLISHED, **OPTIONS)
    wemm.assert_close(alone, expected)
    wemm.assert_close(batched, expected)
    assert dense == []


def test_tensor_parallel_under_its_own_architecture_name(published, expected, tmp_path):
    folder = shutil.copytree(published, tmp_path / "model")
    models.edit_config(folder, architectures=["WeMMEmbedding"])
    vectors = run_engine(embed, folder, quantization="fp8_int4", tensor_parallel_size=2, **OPTIONS)
    wemm.assert_close(vectors, expected)


def test_a_width_that_splits_a_group_names_the_flag_that_works(tmp_path, capsys):
    folder = tmp_path / "published"
    wemm.save_dense(tmp_path / "dense", vision_mlp=80)
    wemm.save_published(tmp_path / "dense", folder)
    options = PUBLISHED | OPTIONS | {"tensor_parallel_size": 2}
    with pytest.raises(EngineError):
        run_engine(embed, folder, **options)
    assert "splits an int4 group of 16; pass --mm-encoder-tp-mode data" in capsys.readouterr().out
    vectors = run_engine(embed, folder, mm_encoder_tp_mode="data", **options)
    wemm.assert_close(vectors, wemm.expected_vectors(folder, wemm.CASES.values()))


@pytest.mark.parametrize(
    "options",
    [{"runner": "pooling"}, {"hf_overrides": {"architectures": ["WeMMEmbedding"]}}],
    ids=["as stored", "by name"],
)
def test_a_bf16_wemm_gets_its_input_format(dense, options):
    vectors = run_engine(embed, dense, [TEXT], **OPTIONS | options)
    wemm.assert_close(vectors, wemm.expected_vectors(dense, [wemm.CASES["text"]]))


PROJ = "model.visual.blocks.1.attn.proj"
DAMAGE = {
    "blocks.1.attn.proj.weight is missing": lambda t: [
        t.pop(f"{PROJ}.{n}") for n in ("weight", "weight_scale")
    ],
    "linear_attn.A_log is missing": lambda t: t.pop(
        "model.language_model.layers.0.linear_attn.A_log"
    ),
    f"{PROJ}.zeros .*is surplus": lambda t: t.update({f"{PROJ}.zeros": torch.zeros(3)}),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_damaged_checkpoint(published, tmp_path, message):
    folder = shutil.copytree(published, tmp_path / "model")
    models.edit_tensors(folder, DAMAGE[message])
    with pytest.raises(EngineError, match=message):
        run_engine(embed, folder, **PUBLISHED, **OPTIONS)


def configure(folder, options):
    from vllm.engine.arg_utils import EngineArgs

    return EngineArgs(str(folder), **OPTIONS, **options).create_engine_config().model_config.runner


def test_it_does_not_generate(published):
    with pytest.raises(EngineError, match="pass --runner pooling"):
        in_process(configure, published, {"quantization": "fp8_int4"})


def test_other_pooling_is_refused(published):
    from vllm.config import PoolerConfig

    options = PUBLISHED | {"pooler_config": PoolerConfig(pooling_type="MEAN")}
    with pytest.raises(EngineError, match="but the pooling is MEAN"):
        in_process(configure, published, options)
