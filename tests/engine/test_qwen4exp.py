"""The published head's model. Its forward pass needs a GPU, so this stops at `compute_logits`."""

import json

import pytest
import torch

from tests.support import models
from tests.support.engine import in_process
from tests.support.heads import assert_restricted, ids_of, save_published_head
from tests.support.tokenizer import tiny_tokenizer

IDS = ids_of("0aA")


def build_load_and_score(folder, setting, table, hidden):
    from vllm.config import set_current_vllm_config
    from vllm.distributed import init_distributed_environment, initialize_model_parallel
    from vllm.engine.arg_utils import EngineArgs
    from vllm.model_executor.model_loader import get_model_loader
    from vllm.utils.torch_utils import set_default_torch_dtype

    overrides = {"ext_ascend": setting}
    options = {"dtype": "bfloat16", "max_model_len": 128, "enforce_eager": True}
    config = EngineArgs(str(folder), hf_overrides=overrides, **options).create_engine_config()
    with set_current_vllm_config(config), set_default_torch_dtype(torch.bfloat16):
        init_distributed_environment(1, 0, f"file://{folder}/rendezvous", 0, "gloo")
        initialize_model_parallel()
        model = get_model_loader(config.load_config).create_model(config, config.model_config)
        embedding = ("model.language_model.embed_tokens.weight", -table)
        model.load_weights([embedding, ("lm_head.weight", table)])
    tables = [name for name, p in model.named_parameters() if p.shape[:1] == (320,)]
    return type(model).__name__, tables, model.compute_logits(hidden)


@pytest.mark.parametrize("source", ["labels", "head"])
def test_compute_logits(tmp_path, source):
    text = models.SMALL | models.DELTA_NET | models.EXPERTS | {"hc_lowrank": 16}
    config = {
        "architectures": ["Qwen4ExpForConditionalGeneration"],
        "model_type": "qwen4_exp",
        "text_config": text,
        "vision_config": models.VISION | {"intermediate_size": 96, "deepstack_visual_indexes": []},
        **models.VISION_TOKENS,
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    models.save_processor(tmp_path, tiny_tokenizer())
    torch.manual_seed(0)
    table, hidden = torch.randn(models.VOCAB, 128).bfloat16() / 16, torch.randn(2, 128).bfloat16()
    setting, used = {"labels": list("0aA")}, table
    if source == "head":
        used = table.flip(1)
        setting = {"head": save_published_head(tmp_path / "head", used[IDS], IDS)}
    name, tables, logits = in_process(build_load_and_score, tmp_path, setting, table, hidden)
    assert name == "Qwen4ExpForConditionalGeneration"
    assert tables == ["language_model.model.embed_tokens.weight"]
    assert_restricted(logits.float(), hidden.float() @ used.float().T, IDS, 2**-7)
