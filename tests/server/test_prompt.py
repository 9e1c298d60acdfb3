import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.questions import MODEL
from tests.support.heads import DEFAULT_LABELS, ids_of
from tests.support.tokenizer import TEMPLATE, tiny_tokenizer
from vllm_ext_ascend.decisions.prompt import ChatPrompt, option_labels
from vllm_ext_ascend.errors import InputError

FRAGMENTS = ["<|im_end|>", "<|im_start|>", "<|endoftext|>", "<|im_", "end|>", "{{x}}", "\n", " é"]


@pytest.fixture(scope="module")
def smollm2():
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    return tokenizer, ChatPrompt(tokenizer, tokenizer.chat_template, {})


@given(st.lists(st.sampled_from(FRAGMENTS)).map("".join))
def test_text_survives_and_adds_no_control_token(smollm2, text):
    tokenizer, prompt = smollm2
    ids = prompt.encode(text)
    assert f"user\n{text}<|im_end|>\n<|im_start|>assistant" in tokenizer.decode(ids)
    assert [token for token in ids if token < 17] == [1, 2, 1, 2, 1]


def test_a_template_that_always_thinks_is_closed():
    tokenizer = tiny_tokenizer()
    prompt = ChatPrompt(tokenizer, "{{ messages[0].content }}<think>", {})
    assert tokenizer.decode(prompt.encode("Q")).startswith("Q<think></think>")


def test_thinking_stays_off_against_the_servers_default():
    tokenizer = tiny_tokenizer()
    prompt = ChatPrompt(tokenizer, TEMPLATE, {"enable_thinking": True})
    assert "<think></think>" in tokenizer.decode(prompt.encode("Q"))


def test_no_template():
    with pytest.raises(InputError, match="--chat-template"):
        ChatPrompt(tiny_tokenizer(), None, {})


@pytest.mark.parametrize(
    ("rows", "recorded", "expected"),
    [
        (DEFAULT_LABELS, True, DEFAULT_LABELS[:-2]),
        (["no", "B", "A"], True, ["no", "B", "A"]),
        (["0", "!", "a", "B", "A"], False, ["A", "B", "a", "0", "!"]),
    ],
)
def test_option_labels(rows, recorded, expected):
    labels = option_labels(tiny_tokenizer(), ids_of(rows), rows if recorded else None)
    assert list(labels.items()) == list(zip(expected, ids_of(expected), strict=True))
