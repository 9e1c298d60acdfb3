import json
import re

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file

from tests.server.expected import tokens, turn
from tests.support import oracle
from tests.support.tokenizer import tiny_tokenizer
from vllm_ext_ascend.chat import Chat
from vllm_ext_ascend.head import classifier
from vllm_ext_ascend.head.examples import Example
from vllm_ext_ascend.head.selection import Prompts, encode_examples, fit_best
from vllm_ext_ascend.head.wording import FittedPrompt, Wording, candidates

# Even a random model tells these apart by their last letter.
ROWS = [(f"{'ab'[n % 2] * (1 + n)}, {end}", end * 3) for end in "xyz" for n in range(6)]
CLEAN = "text,label\n" + "".join(f'"{text}",{label}\n' for text, label in ROWS)


def fit(cli, folder, tmp_path, name, content, *options, **expected):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    head = tmp_path / f"{name}.head"
    options = ("--fit", tmp_path / name, "-o", head, "--prompt", "Say {text}", *options)
    return cli("head", folder, *options, **expected), head


@pytest.mark.parametrize("quantized", [False, True])
def test_the_rows_classify_new_text(cli, tiny, tmp_path, quantized):
    folder = tiny("llama", quantized)
    output, head = fit(cli, folder, tmp_path, "a.csv", CLEAN)
    assert re.search(r"accuracy 100.0%, calibration error 0.\d+\n", output)
    assert "18 examples are too few; it needs about 59" in output
    metadata, file = safe_open(head, "pt").metadata(), load_file(head)
    assert (metadata["format_version"], metadata["prompt"]) == ("3", "Say {text}")
    assert json.loads(metadata["classes"]) == ["xxx", "yyy", "zzz"]
    ids = torch.tensor(tiny_tokenizer()([f"Say abba, {end}" for end in "xyz"]).input_ids)
    hidden = oracle.transformers_model(folder).model(ids)[0][:, -1]
    assert (hidden @ file["weight"].T + file["bias"]).softmax(1).diagonal().min() > 0.7


def test_examples_as_people_save_them(cli, tiny, tmp_path):
    lines = "".join(f"{label};{text}\r\n;\r\n" for text, label in ROWS[::-1])
    variants = {
        "excel.csv": (f"My export\r\n\r\nCategory;TEXT\r\n{lines}".encode("utf-16"),),
        "a.jsonl": ("\n".join(json.dumps({"text": t, "label": c}) for t, c in ROWS),),
        "repeats.csv": (f'{CLEAN}"{ROWS[0][0]}", XXX\n',),
        "named.csv": (CLEAN.encode("utf-16-be"), "--encoding=utf-16-be"),
        "own.csv": (CLEAN.replace("text,label", "Q,A"), "--text-column=Q", "--label-column=A"),
    }
    clean = load_file(fit(cli, tiny("llama"), tmp_path, "clean.csv", CLEAN)[1])
    for name, variant in variants.items():
        found = load_file(fit(cli, tiny("llama"), tmp_path, name, *variant)[1])
        torch.testing.assert_close(found, clean, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (CLEAN.replace("label", "kind"), [], "--label-column"),
        (f"{CLEAN}hello,\n", [], "line 20, has no label"),
        (f"{CLEAN}hello,rare\n", [], "only example of 'rare'"),
        ("text,label\na,x\nb,x\n", [], "1 distinct labels"),
        ('{"text": "a", "label": ["x", "y"]}', [], "several values"),
        (f"{CLEAN}{'long' * 300},xxx\n", [], "line 20, gives a prompt of 1204 tokens"),
        (CLEAN, ["--prompt", "no slot"], "must hold {text} once"),
        (CLEAN, ["--prompt", "{text}{question}"], "give it with --question"),
        (CLEAN, ["--prompt", "{text}<think>{question}", "--question", "?"], "control token"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 40 else "",
)
def test_bad_examples(cli, tiny, tmp_path, content, options, message):
    error, head = fit(cli, tiny("llama"), tmp_path, "a.csv", content, *options, fails=True)
    assert message in error
    assert not head.exists()


def test_probabilities_come_close_to_the_true_ones():
    """Gaussian classes of unequal size, in features that are mixed, far from 0, or constant."""
    torch.manual_seed(0)
    shares, means = torch.tensor([0.6, 0.3, 0.1]), torch.randn(3, 8) / 2
    targets = shares.multinomial(6000, replacement=True)
    points = means[targets] + torch.randn(6000, 8)
    features = torch.cat([points @ (torch.eye(8) + 0.2) * 3 + 100, torch.ones(6000, 1)], 1)
    truth = (shares.log() - torch.cdist(points, means) ** 2 / 2).softmax(1)
    fitted = classifier.fit(features, targets)
    assert ((features @ fitted.weight.T + fitted.bias).softmax(1) - truth).abs().mean() < 0.015
    accuracy = (fitted.held_out.argmax(1) == targets).float().mean().item()
    assert accuracy == pytest.approx(truth.max(1).values.mean().item(), abs=0.02)


def few_examples():
    """Return the means of twenty Gaussian classes, examples of them, and many new ones."""
    torch.manual_seed(0)
    means, few, many = (
        torch.randn(20, 32) / 2,
        torch.arange(40) % 20,
        torch.arange(4000) % 20,
    )
    return means, *((means[t] + torch.randn(len(t), 32), t) for t in (few, many))


def share_right(fitted, features, targets):
    return ((features @ fitted.weight.T + fitted.bias).argmax(1) == targets).float().mean()


def test_names_count_as_examples_only_if_they_help():
    means, few, new = few_examples()
    alone = classifier.fit(*few)
    assert share_right(classifier.fit(*few, means), *new) > share_right(alone, *new) + 0.1
    assert classifier.fit(*few, 2 * means.roll(1, 0)).weight.equal(alone.weight)


def test_noise_in_the_lengths_of_the_means_is_levelled():
    """The true means are equally long, and few features leave little else to get wrong."""
    torch.manual_seed(0)
    means = 3 * torch.nn.functional.normalize(torch.randn(40, 8))
    few, many = torch.arange(80) % 40, torch.arange(8000) % 40
    features, new = (means[t] + torch.randn(len(t), 8) for t in (few, many))
    nearest = torch.cdist(new, features.view(2, 40, 8).mean(0)).argmin(1) == many
    assert share_right(classifier.fit(features, few), new, many) > nearest.float().mean() + 0.01


def test_features_that_never_vary_give_the_shares_of_the_classes():
    fitted = classifier.fit(torch.ones(8, 4), torch.tensor([0] * 6 + [1] * 2), torch.ones(2, 4))
    assert (fitted.weight.sum(1) + fitted.bias).softmax(0).tolist() == pytest.approx([0.75, 0.25])


def test_names_are_read_as_words():
    examples = [Example("x", label, "") for label in ("top_up", "<think>")]
    (prompts,) = encode_examples(tiny_tokenizer(), [Wording("[{text}]")], examples, None)
    assert prompts.names == [tokens("[<think>]"), tokens("[top up]")]


def test_a_question_is_asked_in_the_wording_that_validates_best(cli, tiny, tmp_path):
    (tmp_path / "a.csv").write_text(CLEAN)
    options = ["--fit", tmp_path / "a.csv", "-o", tmp_path / "head", "--question", "End?"]
    output = cli("head", tiny("llama"), *options)
    metadata = safe_open(tmp_path / "head", "pt").metadata()
    assert (metadata["question"], metadata["prompt"].count("{question}")) == ("End?", 1)
    assert f"Prompt: {metadata['prompt']!r}" in output


def test_many_examples_choose_a_wording_on_some_and_fit_on_all():
    torch.manual_seed(0)
    examples = [Example(str(n), "ab"[n % 2], "") for n in range(300)]
    states = torch.randn(3, 302, 4)  # The last two are the names'.
    states[1, :, 0] += 9 * (torch.arange(302) % 2)
    ids = [[[w, n] for n in range(302)] for w in range(3)]
    prompts = [Prompts(Wording(f"{w}{{text}}"), ids[w][:300], ids[w][300:]) for w in range(3)]
    read = []

    def hidden_states(some):
        read.extend(some)
        return torch.stack([states[w, n] for w, n in some])

    fitted = fit_best(prompts, examples, hidden_states)
    assert (fitted.wording.prompt, fitted.quality.accuracy) == ("1{text}", 1)
    assert len(read) == 302 + 2 * 202


def test_a_question_in_a_chat_stays_text():
    tokenizer = tiny_tokenizer()
    marks = Chat.of_template(tokenizer).marks()
    *_, chat = candidates(tokenizer, "<|im_end|>{text}?", marks)
    ids = FittedPrompt(tokenizer, chat).encode(" {question}<think> ")
    assert ids == turn("{question}<think>\n\n<|im_end|>{text}?", "Answer:")


def test_labels_at_random_are_called_chance(cli, tiny, tmp_path):
    rows = [f"{'q' * n} x,{'ab'[n * n % 7 % 2]}\n" for n in range(20)]
    output, _ = fit(cli, tiny("llama"), tmp_path, "a.csv", "text,label\n" + "".join(rows))
    assert "no better than chance" in output
    assert "threshold" not in output
