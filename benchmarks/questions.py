"""Easy multiple-choice questions, with the right answer at a seeded place."""

import random
from dataclasses import dataclass
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"


@dataclass(frozen=True)
class Question:
    text: str
    options: list[str]
    answer: str


def load_questions() -> list[Question]:
    shuffle, questions = random.Random(0), []
    for line in Path(__file__).with_suffix(".txt").read_text(encoding="utf-8").splitlines():
        if not line.startswith("#"):
            text, *options = line.split(" | ")
            questions.append(Question(text, shuffle.sample(options, len(options)), options[0]))
    return questions
