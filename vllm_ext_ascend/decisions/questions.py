"""A question as the scorer takes it, whichever route or caller it came from."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from vllm_ext_ascend.errors import InputError

MAX_QUESTIONS = 200
MAX_OPTIONS = 255
MAX_LEVELS = 10
# Over all the questions about one state.
MAX_TOTAL_OPTIONS = 4096
MAX_TOTAL_TOKENS = 2**21

NO_STATE = "N/A"  # Stands for the state in a prior.
SYNONYMS = (("yes", "true", "1"), ("no", "false", "0"))

MethodName = Literal["labels", "text"]


class Refusal(InputError):
    """A request that cannot be answered, and the field that is to blame."""

    def __init__(self, message: str, parameter: str | None = None) -> None:
        super().__init__(message)
        self.parameter = parameter


@dataclass(frozen=True)
class Question:
    instructions: str
    names: Sequence[str]  # What a fitted head knows the options by. None at all means its classes.
    texts: Sequence[str]  # What a language model reads.
    # For labels: whether to list the options as given, not sorted, and in how many rotations.
    ordered: bool = True
    rotations: int = 4
    notes: Sequence[str] = ()  # Lines that a language model reads before the instructions.
    name: str | None = None  # A fitted head of this name answers it.

    @property
    def wording(self) -> str:
        return "\n".join(filter(None, [*self.notes, self.instructions]))


class Answer(NamedTuple):
    method: str
    names: Sequence[str]
    probabilities: list[float]  # By option.
    head: str | None = None
    head_hash: str | None = None
    chosen_class: str | None = None  # As the head's file spells it.
    clears_threshold: bool | None = None

    def source(self) -> dict[str, Any]:
        """Return the fields that every route adds to its answer."""
        fields: dict[str, Any] = {"method": self.method}
        if self.head_hash is not None:
            fields |= {"head": self.head, "head_hash": self.head_hash}
        if self.clears_threshold is not None:
            fields["clears_threshold"] = self.clears_threshold
        return fields


def choice(instructions: str, options: Sequence[tuple[str, str]], ordered: bool) -> Question:
    """Each option is a name and a description, which may be empty."""
    texts = [_option_text(name, description.strip()) for name, description in options]
    if not all(texts):
        raise Refusal("an option has no text; give it a name or a description", "questions")
    return Question(instructions, [name for name, _ in options], texts, ordered)


def yes_or_no(instructions: str, yes: str = "", no: str = "") -> Question:
    notes = [yes and f"Yes means: {yes}", no and f"No means: {no}"]
    return Question(instructions, ["yes", "no"], ["Yes", "No"], ordered=False, notes=notes)


def for_classes(instructions: str, classes: list[str]) -> tuple[Question, list[str]]:
    """Return the question as `/v1/systemone` would ask it, and the class of each option."""
    yes, no = ([name for name in classes if name.casefold() in words] for words in SYNONYMS)
    if len(classes) == 2 and yes and no:
        return yes_or_no(instructions), yes + no
    return choice(instructions, [(name, "") for name in classes], ordered=False), classes


def likeliest(names: Sequence[str], probabilities: Sequence[float]) -> int:
    """A tie goes by name, so that it does not depend on the options' order."""
    return min(range(len(names)), key=lambda i: (-probabilities[i], names[i]))


def mean_level(probabilities: Sequence[float]) -> float:
    return sum(level * probability for level, probability in enumerate(probabilities))


def _option_text(name: str, description: str) -> str:
    # No model would answer `card_arrival`, but many would answer "card arrival".
    words = name.replace("_", " ").strip() or name.strip()
    if description in ("", name, words):
        return words
    return f"{words}: {description}" if words else description
