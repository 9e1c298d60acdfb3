"""What quantization and option order do to SmolLM2's answers."""

import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import requests
import torch
import transformers
from torch.nn import functional

from benchmarks.calibration import decoded
from benchmarks.questions import MODEL, Question, load_questions
from benchmarks.timing import default_device, describe, print_table
from examples.server import COMMAND, serving
from vllm_ext_ascend.chat import Chat
from vllm_ext_ascend.decisions.prompt import ChatPrompt, user_text
from vllm_ext_ascend.quantizer.convert import quantize

PROSE = Path(__file__).parent.parent / "LICENSE"


def logits(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    prompt = ChatPrompt(Chat.of_template(tokenizer))
    labels = tokenizer.convert_tokens_to_ids(list("ABCD"))
    questions = load_questions()
    choices = [prompt.encode(user_text(q.text, q.options, "ABCD")) for q in questions]
    texts = {
        "Apache licence": " ".join(PROSE.read_text().split()),
        "Questions and answers as text": "\n".join(f"{q.text} {q.answer}" for q in questions),
    }
    results = {}
    for name, text in texts.items():
        windows = torch.tensor(tokenizer.encode(text)).split(512)
        results[name] = torch.cat([model(window[None]).logits[0] for window in windows])
    last = [model(torch.tensor([ids]), logits_to_keep=1).logits[0, -1] for ids in choices]
    return results | {"Choices, over four labels": torch.stack(last)[:, labels]}


@torch.no_grad()
def fidelity(folder: Path) -> Iterator[list[object]]:
    """Compare in float32 through Transformers, so that only the weights differ."""
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    original = logits(model)
    model.load_state_dict({name: tensor for name, tensor, _ in decoded(folder)}, strict=False)
    for name, ours in logits(model).items():
        pair = (ours.log_softmax(-1), original[name].log_softmax(-1))
        divergence = functional.kl_div(*pair, log_target=True, reduction="batchmean")
        agreement = (ours.argmax(-1) == original[name].argmax(-1)).float().mean()
        yield [name, len(ours), f"{divergence:.4f}", f"{agreement:.1%}"]


def order_bias(url: str) -> Iterator[list[object]]:
    def choose(question: Question, step: int, rotations: int) -> str:
        options = question.options[::step]
        body: dict[str, Any] = {
            "question": question.text,
            "options": options,
            "rotations": rotations,
        }
        reply = requests.post(f"{url}/v1/choice", json=body, timeout=1800)
        reply.raise_for_status()
        return options[reply.json()["selected_index"] - 1]

    questions = load_questions()
    count = len(questions)
    for rotations in (1, 4):
        with ThreadPoolExecutor(8) as threads:
            forward, backward = (
                list(threads.map(choose, questions, [step] * count, [rotations] * count))
                for step in (1, -1)
            )
        flips = sum(a != b for a, b in zip(forward, backward, strict=True))
        right = sum(a == q.answer for a, q in zip(forward + backward, questions * 2, strict=True))
        yield [rotations, f"{flips} of {count}", f"{right / (2 * count):.1%}"]


def main() -> None:
    with tempfile.TemporaryDirectory() as work:
        folder = Path(work) / "quantized"
        quantize(MODEL, folder)
        print(f"\n{MODEL} in fp8_int4. {describe(default_device())}\n")
        print_table(["Input", "Positions", "KL divergence, nats", "Same top-1"], fidelity(folder))
        options = ["--choice", "--enforce-eager", "--max-model-len", "512", "--block-size", "32"]
        options += ["--hf-overrides", '{"head_dtype": "float32"}']
        with serving([COMMAND, "serve", folder, *options], Path(work) / "log") as url:
            print_table(["Rotations", "Flips when reversed", "Right answers"], order_bias(url))


if __name__ == "__main__":
    main()
