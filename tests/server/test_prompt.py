from importlib import resources

import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.questions import MODEL
from tests.support.heads import DEFAULT_LABELS, ids_of
from tests.support.tokenizer import TEMPLATE, tiny_tokenizer
from vllm_ext_ascend.chat import Chat
from vllm_ext_ascend.decisions.labels import label_tokens
from vllm_ext_ascend.decisions.methods import ByLabels
from vllm_ext_ascend.decisions.prompt import ChatPrompt, option_labels
from vllm_ext_ascend.decisions.questions import Question, yes_or_no

FRAGMENTS = ["<|im_end|>", "<|im_start|>", "<|endoftext|>", "<|im_", "end|>", "{{x}}", "\n", " é"]


@pytest.fixture(scope="module")
def smollm2():
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    return tokenizer, ChatPrompt(Chat.of_template(tokenizer))


@given(st.lists(st.sampled_from(FRAGMENTS)).map("".join))
def test_text_survives_and_adds_no_control_token(smollm2, text):
    tokenizer, prompt = smollm2
    ids = prompt.encode(text)
    assert f"user\n{text}<|im_end|>\n<|im_start|>assistant" in tokenizer.decode(ids)
    assert [token for token in ids if token < 17] == [1, 2, 1, 2, 1]


@pytest.fixture(scope="module")
def sentencepiece(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mistral")
    model = resources.files("mistral_common") / "data" / "tokenizer.model.v1"
    (folder / "tokenizer.model").write_bytes(model.read_bytes())
    return transformers.LlamaTokenizer.from_pretrained(folder)


@pytest.mark.parametrize(
    ("pieces", "recorded", "ending"),
    [
        (None, False, ["▁(", "A"]),
        (["A", "B"], True, ["▁(", "A"]),
        (["▁A", "▁B"], True, ["▁option", "▁A"]),  # As the first release wrote them.
        (["▁B", "▁A"], False, ["▁option", "▁A"]),
    ],
)
def test_the_scored_token_is_the_one_that_follows(sentencepiece, pieces, recorded, ending):
    rows = pieces and sentencepiece.convert_tokens_to_ids(pieces)
    labels = option_labels(sentencepiece, rows, ["A", "B"] if recorded else None)
    sentencepiece.chat_template = TEMPLATE
    method = ByLabels(Chat.of_template(sentencepiece), labels)
    prompt, label, _ = next(method.terms("Q", Question("", "xy", "xy"))).continuation
    assert sentencepiece.convert_ids_to_tokens([prompt[-1], *label]) == ending


@pytest.mark.parametrize(
    ("labels", "pieces"),
    [(["A", "7"], ["A", "7"]), (["yes", "customers"], ["▁yes", "▁customers"])],
)
def test_sentencepiece_rows(sentencepiece, labels, pieces):
    rows = label_tokens(sentencepiece, labels).values()
    assert sentencepiece.convert_ids_to_tokens(list(rows)) == pieces


def test_a_full_head_has_255_labels(smollm2):
    labels = option_labels(smollm2[0], None, None)
    assert len(set(labels.values())) == 255
    assert smollm2[0].batch_decode([[token] for token in labels.values()]) == list(labels)


def test_options_that_are_labels_keep_them():
    method = ByLabels(Chat.of_template(tiny_tokenizer()), {"no": 8, "yes": 9})
    terms = method.terms("Q", yes_or_no("Is it?"))
    assert {(term.option, *term.continuation.tokens) for term in terms} == {(0, 9), (1, 8)}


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
