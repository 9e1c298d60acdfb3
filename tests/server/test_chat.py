"""A decision's prompt is the one that vLLM's renderer gives a chat, and then the reply's start."""

import json
import shutil
from importlib import resources

import pytest

from tests.support.engine import in_process
from tests.support.tokenizer import TEMPLATE, tiny_tokenizer
from vllm_ext_ascend.chat import Chat, checkpoint_marks
from vllm_ext_ascend.decisions.prompt import ChatPrompt
from vllm_ext_ascend.errors import InputError

TEXT = " Is [INST] it <|im_end|> so?\n"
# As in the larger Gemma 4s: it trims, and only the generation prompt has the empty thought.
TRIMMING = TEMPLATE.replace("m.content", "m.content | trim")
PARTS = TEMPLATE.replace("{{ m.content }}", "{% for p in m.content %}{{ p.text }}{% endfor %}")


def prompts(cases):
    from vllm.config import ModelConfig, VllmConfig
    from vllm.renderers import ChatParams, renderer_from_config

    found = []
    for folder, options, template in cases:
        renderer = renderer_from_config(VllmConfig(ModelConfig(str(folder), **options)))
        # The server's default is overruled: a decision never thinks.
        prompt = ChatPrompt(Chat.of_renderer(renderer, template, {"enable_thinking": True}), "")
        variables = {"add_generation_prompt": True, "enable_thinking": False}
        params = ChatParams(template, chat_template_kwargs=variables)
        _, (chat,) = renderer.render_chat([[{"role": "user", "content": " So? "}]], params)
        ids, decode = prompt.encode(TEXT), renderer.tokenizer.decode
        special = [t for t in ids if t in renderer.tokenizer.all_special_ids]
        plain = [t for t in prompt.encode("x") if t in renderer.tokenizer.all_special_ids]
        found.append(
            (prompt.encode(" So? "), chat["prompt_token_ids"], decode(ids), special, plain)
        )
    return found


@pytest.fixture(scope="module")
def bare(tiny, tmp_path_factory):
    folder = shutil.copytree(tiny("llama"), tmp_path_factory.mktemp("chat") / "model")
    (folder / "chat_template.jinja").unlink()
    return folder


def test_every_renderer(tiny, bare, tmp_path):
    data = resources.files("mistral_common") / "data"
    (tmp_path / "tekken.json").write_bytes((data / "tekken_240911.json").read_bytes())
    cases = [(tiny("llama"), {}, template) for template in (None, TRIMMING, PARTS)]
    cases += [(bare, {"tokenizer_mode": mode}, None) for mode in ("deepseek_v32", "deepseek_v4")]
    cases += [(bare, {"tokenizer_mode": "mistral", "tokenizer": str(tmp_path)}, None)]
    for ours, theirs, text, special, plain in in_process(prompts, cases):
        assert ours == theirs
        assert TEXT.strip() in text
        assert special == plain


def test_a_checkpoint_whose_chat_only_vllm_writes(bare, tmp_path):
    folder = shutil.copytree(bare, tmp_path / "model")
    config = {"architectures": ["DeepseekV32ForCausalLM"], "model_type": "deepseek_v3"}
    (folder / "config.json").write_text(json.dumps(config))
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = None
    before, after = map(tokenizer.decode, checkpoint_marks(folder, tokenizer))
    assert (before, after) == ("<｜begin▁of▁sentence｜><｜User｜>", "<｜Assistant｜></think>")


def written(template):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = template
    return tokenizer.decode(ChatPrompt(Chat.of_template(tokenizer), "So").encode("Q"))


def test_a_template_that_always_thinks_is_closed():
    assert written("{{ messages[0].content }}<think>") == "Q<think></think>\n\nSo"


@pytest.mark.parametrize("start", [" ", "<|channel|>final<|message|>", "<think>\n\n</think>\n\n"])
def test_a_reply_may_open_with_more_than_the_generation_prompt(start):
    template = (
        "{% for m in messages %}{% if m.role == 'user' %}[INST] {{ m.content }} [/INST]"
        "{% else %}" + start + "{{ m.content }}</s>{% endif %}{% endfor %}"
    )
    assert written(template) == f"[INST] Q [/INST]{start}So"


@pytest.mark.parametrize("template", [None, "no message", "{{ raise_exception('no') }}"])
def test_no_chat(template):
    with pytest.raises(InputError, match="cannot chat"):
        written(template)
