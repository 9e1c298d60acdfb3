"""The ways to ask a model. Each makes an option's score a weighted sum of log-probabilities."""

import math
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, NamedTuple

from vllm.exceptions import GenerationError

from vllm_ext_ascend.chat import Chat
from vllm_ext_ascend.decisions import prompt
from vllm_ext_ascend.decisions.continuations import Continuation
from vllm_ext_ascend.decisions.labels import folded, starts_a_word, tokens_after
from vllm_ext_ascend.decisions.questions import (
    MAX_OPTIONS,
    NO_STATE,
    SYNONYMS,
    Answer,
    Question,
    Refusal,
    likeliest,
)
from vllm_ext_ascend.decisions.template import control_tokens
from vllm_ext_ascend.decisions.wording import BEFORE_ANSWER, FittedPrompt, asks
from vllm_ext_ascend.files.tokens import spell_out
from vllm_ext_ascend.head.file import HeadFile


class Term(NamedTuple):
    option: int
    weight: float
    continuation: Continuation
    prior: bool = False  # It does not depend on the state, so it is worth keeping.


class Method(ABC):
    name: ClassVar[str]  # As a reply gives it.
    labels: Sequence[str] = ()
    most_options = MAX_OPTIONS

    @abstractmethod
    def terms(self, state: str, question: Question) -> Iterator[Term]:
        """Yield the terms of every option's score, or refuse the question."""

    def answer(self, question: Question, scores: Sequence[float]) -> Answer:
        return Answer(self.name, question.names, _softmax(scores))


class ByLabels(Method):
    """List the options, and score their labels."""

    name = "labels"

    def __init__(self, chat: Chat, labels: dict[str, int]) -> None:
        self.labels = list(labels)[:MAX_OPTIONS]
        self._token_ids = list(labels.values())
        # A head's rows are given, so the prompt must end where its tokens can follow.
        spaced = all(starts_a_word(chat.tokenizer, token) for token in self._token_ids[:2])
        reply = prompt.BEFORE_SPACED_LABEL if spaced else prompt.BEFORE_LABEL
        self._prompt = prompt.ChatPrompt(chat, reply)

    def terms(self, state: str, question: Question) -> Iterator[Term]:
        count = len(question.texts)
        if count > len(self.labels):
            raise Refusal(
                f"options must hold 2 to {len(self.labels)} entries, one for each label that this "
                f"model has, not {count}; for more, use text with no compact head, or fit a head",
                "options",
            )
        asked, orders = prompt.paragraphs(state, question.wording), self._orders(question)
        for order in orders:
            listed = [question.texts[option] for option in order]
            ids = tuple(self._prompt.encode(prompt.user_text(asked, listed, self.labels[:count])))
            for option, token in zip(order, self._token_ids, strict=False):
                # A bias for a place adds to the log-probability, so a mean of those cancels it.
                yield Term(option, 1 / len(orders), Continuation(ids, (token,)))

    def _orders(self, question: Question) -> list[list[int]]:
        """Return evenly spaced rotations of the options, starting with none."""
        count, texts = len(question.texts), [text.casefold() for text in question.texts]
        order = list(range(count))
        if not question.ordered:
            labels = [label.strip().casefold() for label in self.labels[:count]]
            if sorted(labels) == sorted(set(texts)):  # "(yes) No" would mislead.
                return [[texts.index(label) for label in labels]]
            order.sort(key=question.texts.__getitem__)
        turns = min(question.rotations, count)
        shifts = [turn * count // turns for turn in range(turns)]
        return [order[shift:] + order[:shift] for shift in shifts]


class ByText(Method):
    """Score each option's own words: how much likelier the state makes them as the answer."""

    name = "text"

    def __init__(self, chat: Chat) -> None:
        self._tokenizer, self._controls = chat.tokenizer, control_tokens(chat.tokenizer)
        self._prompt = prompt.ChatPrompt(chat, BEFORE_ANSWER)

    def terms(self, state: str, question: Question) -> Iterator[Term]:
        instructions = question.wording
        if not state.strip():  # Then all the evidence is in the question.
            state, instructions = instructions, ""
        asked, blank = (
            tuple(self._prompt.encode(prompt.paragraphs(text, instructions)))
            for text in (state, NO_STATE)
        )
        for option, text in enumerate(question.texts):
            ids = tokens_after(self._tokenizer, BEFORE_ANSWER, f" {text.strip()}")
            tokens = tuple(spell_out(self._tokenizer, ids, self._controls))
            # The noise in a sum grows with the root of its length.
            weight = max(len(tokens), 1) ** -0.5
            yield Term(option, weight, Continuation(asked, tokens))
            yield Term(option, -weight, Continuation(blank, tokens), prior=True)


class ByFittedHead(Method):
    """The head has a row for each class, and reads the state in its own prompt."""

    name = "head"

    def __init__(
        self, tokenizer: Any, path: str, file: HeadFile, digest: str, title: str | None
    ) -> None:
        """`title` is what requests call it, or None if it has taken the output layer's place."""
        assert file.classes and file.wording
        self.path, self.digest, self.title = path, digest, title
        self.fingerprint, self.threshold = file.fingerprint, file.threshold
        self.checked_on: str | None = None  # The version of the weights that it last fitted.
        self.key = None if title is None else uuid.uuid4().hex  # What workers call it.
        self.wording, self._prompt = file.wording, FittedPrompt(tokenizer, file.wording)
        tokens = file.token_ids if title is None else range(len(file.classes))
        self.classes = classes = dict(zip(file.classes, tokens, strict=True))
        self.most_options = max(MAX_OPTIONS, len(classes))
        self._folded = {folded(name): name for name in classes}
        for names in SYNONYMS:
            for name in names[1:]:
                if name in self._folded and len(classes) == 2:
                    self._folded.setdefault(names[0], self._folded[name])

    def terms(self, state: str, question: Question) -> Iterator[Term]:
        if not asks(self.wording, question.instructions):
            raise Refusal(
                f"the fitted head answers {self.wording.question!r}, not "
                f"{question.instructions[:200]!r}; ask that, or leave the instructions empty",
                "instructions",
            )
        ids = tuple(self._prompt.encode(state))
        tokens = [self.classes[self._class_of(name)] for name in question.names]
        if self.threshold is not None:  # It holds for a probability among all the classes.
            tokens += sorted({*self.classes.values()} - {*tokens})
        for option, token in enumerate(tokens):
            yield Term(option, 1.0, Continuation(ids, (token,), self.key))

    def answer(self, question: Question, scores: Sequence[float]) -> Answer:
        offered, clears = len(question.names), None
        if self.threshold is not None:
            clears = max(_softmax(scores)[:offered]) >= self.threshold
        probabilities = _softmax(scores[:offered])
        chosen = self._class_of(question.names[likeliest(question.names, probabilities)])
        about = self.title, self.digest, chosen, clears
        return Answer(self.name, question.names, probabilities, *about)

    def _class_of(self, option: str) -> str:
        name = option if option in self.classes else self._folded.get(folded(option))
        if name is None:
            raise Refusal(
                f"the fitted head does not know the option {option[:80]!r}; "
                f"choose among its own: {', '.join(self.classes)}",
                "options",
            )
        return name


def _softmax(scores: Sequence[float]) -> list[float]:
    if any(map(math.isnan, scores)) or not math.isfinite(top := max(scores)):
        raise GenerationError("the model's logits are not finite; try a wider --dtype")
    weights = [math.exp(score - top) for score in scores]
    total = math.fsum(weights)
    return [weight / total for weight in weights]
