import json

import pytest
import torch

from tests.server.expected import turn
from tests.support.heads import ModelDouble
from tests.support.tokenizer import tiny_tokenizer
from vllm_ext_ascend.chat import Chat
from vllm_ext_ascend.decisions.fitting import classifier
from vllm_ext_ascend.decisions.fitting.examples import Example, read_examples
from vllm_ext_ascend.decisions.fitting.selection import fit_head, name_examples
from vllm_ext_ascend.decisions.wording import FittedPrompt, candidates

# Even a random model tells these apart by their last letter.
ROWS = [(f"{'ab'[n % 2] * (1 + n)}, {end}", end * 3) for end in "xyz" for n in range(6)]
CLEAN = "text,label\n" + "".join(f'"{text}",{label}\n' for text, label in ROWS)


def test_examples_as_people_save_them(tmp_path):
    def read(name, content, **options):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return [(each.text, each.label) for each in read_examples(tmp_path / name, **options)]

    lines = "".join(f"{label};{text}\r\n;\r\n" for text, label in ROWS[::-1])
    clean = read("clean.csv", CLEAN)
    assert sorted(clean) == sorted(ROWS)
    assert read("excel.csv", f"My export\r\n\r\nCategory;TEXT\r\n{lines}".encode("utf-16")) == clean
    assert read("a.jsonl", "\n".join(json.dumps({"text": t, "label": c}) for t, c in ROWS)) == clean
    assert read("repeats.csv", f'{CLEAN}"{ROWS[0][0]}", XXX\n') == clean


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (CLEAN.replace("label", "kind"), [], "--label-column"),
        (f"{CLEAN}hello,\n", [], "line 20, has no label"),
        (f"{CLEAN}hello,rare\n", [], "only example of 'rare'"),
        ("text,label\na,x\nb,x\n", [], "1 distinct labels"),
        ('{"text": "a", "label": ["x", "y"]}', [], "several values"),
        (CLEAN, ["--prompt", "no slot"], "must hold {text} once"),
        (CLEAN, ["--prompt", "{text}{question}"], "give it with --question"),
        (CLEAN, ["--url", "localhost"], "such as http://"),
        (CLEAN, ["--url", "localhost", "--dtype", "half"], "drop --dtype or --url"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 40 else "",
)
def test_bad_input_is_refused_before_an_engine_starts(cli, tmp_path, content, options, message):
    (tmp_path / "a.csv").write_text(content)
    words = "head", "./no-model", "--fit", tmp_path / "a.csv", "-o", tmp_path / "head"
    assert message in cli(*words, *options, fails=True)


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
    return ((features @ fitted.weight.T + fitted.bias).argmax(1) == targets).float().mean().item()


def test_names_count_as_examples_only_if_they_help():
    means, few, new = few_examples()
    alone = classifier.fit(*few)
    assert share_right(classifier.fit(*few, means), *new) > share_right(alone, *new) + 0.1
    misnamed = classifier.fit(*few, 2 * means.roll(1, 0))
    assert share_right(misnamed, *new) == pytest.approx(share_right(alone, *new), abs=0.005)


@pytest.mark.parametrize("knows", [True, False])
def test_a_head_starts_from_the_models_own_answer_unless_that_is_wrong(knows):
    """One feature of 256 tells the classes apart, which twenty examples are too few to find."""
    torch.manual_seed(0)
    truth, shares = torch.eye(256)[0], []
    rows = torch.stack([-truth, truth]) if knows else torch.randn(2, 256)

    def draw(count):
        targets = torch.arange(count) % 2
        return torch.randn(count, 256) + (4 * targets[:, None] - 2) * truth, targets

    for _ in range(10):
        few, new = draw(20), draw(1000)
        fits = (
            classifier.fit(*few, None, classifier.OwnAnswer(rows, torch.zeros(256))),
            classifier.fit(*few),
        )
        shares.append([share_right(each, *new) for each in fits])
    with_it, without = torch.tensor(shares).mean(0)
    assert without < 0.85
    assert with_it > (0.957 if knows else without - 0.1)  # The best possible is 0.977.


def test_noise_in_the_lengths_of_the_means_is_levelled():
    """The true means are equally long, and few features leave little else to get wrong."""
    torch.manual_seed(0)
    few, many, gains = torch.arange(80) % 40, torch.arange(8000) % 40, []
    for _ in range(5):
        means = 3 * torch.nn.functional.normalize(torch.randn(40, 8))
        features, new = (means[t] + torch.randn(len(t), 8) for t in (few, many))
        nearest = torch.cdist(new, features.view(2, 40, 8).mean(0)).argmin(1) == many
        gains.append(share_right(classifier.fit(features, few), new, many) - nearest.float().mean())
    assert sum(gains) / len(gains) > 0.01


def test_features_that_never_vary_give_the_shares_of_the_classes():
    fitted = classifier.fit(torch.ones(8, 4), torch.tensor([0] * 6 + [1] * 2), torch.ones(2, 4))
    assert (fitted.weight.sum(1) + fitted.bias).softmax(0).tolist() == pytest.approx([0.75, 0.25])


def test_names_are_read_as_words():
    examples = [Example("x", label, "") for label in ("top_up", "<think>")]
    assert [each.text for each in name_examples(examples)] == ["<think>", "top up"]


@pytest.mark.parametrize(("signals", "chosen"), [((0, 9), "1"), ((3, 3), "0")])
def test_another_prompt_is_chosen_on_some_examples_if_it_is_clearly_better(signals, chosen):
    torch.manual_seed(0)
    targets = torch.arange(300) % 2
    noise = torch.randn(300, 4)
    model = ModelDouble(*(noise + signal * targets[:, None] for signal in signals))
    fitted = fit_head(model, model.examples(targets))
    assert (fitted.wording.prompt, fitted.quality.accuracy > 0.99) == (f"{chosen}{{text}}", True)
    assert model.read == 303 + 203  # With two names, and a prompt with no state.


def test_a_question_in_a_chat_stays_text():
    tokenizer = tiny_tokenizer()
    marks = Chat.of_template(tokenizer).marks()
    chat, _ = candidates(tokenizer, "<|im_end|>{text}?", None, marks)
    ids = FittedPrompt(tokenizer, chat).encode(" {question}<think> ")
    assert ids == turn("{question}<think>\n\n<|im_end|>{text}?", "Answer:")
