"""The ways to ask a model. Each makes an option's score a weighted sum of log-probabilities."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, NamedTuple

from vllm_ext_ascend.chat import Chat
from vllm_ext_ascend.decisions import prompt
from vllm_ext_ascend.decisions.continuations import Continuation
from vllm_ext_ascend.decisions.questions import MAX_OPTIONS, Question, Refusal
from vllm_ext_ascend.files.tokens import spell_out
from vllm_ext_ascend.head.file import HeadFile
from vllm_ext_ascend.head.frame import control_tokens
from vllm_ext_ascend.head.labels import folded, starts_a_word, tokens_after
from vllm_ext_ascend.head.wording import BEFORE_ANSWER, FittedPrompt

_NO_STATE = "N/A"
SYNONYMS = (("yes", "true", "1"), ("no", "false", "0"))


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
                f"model has, not {count}; for more, score by text on a full head, or fit a head",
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
            for text in (state, _NO_STATE)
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

    def __init__(self, tokenizer: Any, path: str, file: HeadFile, beside: str | None) -> None:
        """`beside` is the head's name, or None if it has taken the output layer's place."""
        assert file.classes and file.wording
        self.path, self.fingerprint, self._beside = path, file.fingerprint, beside
        self._wording, self._prompt = file.wording, FittedPrompt(tokenizer, file.wording)
        tokens = file.token_ids if beside is None else range(len(file.classes))
        self.classes = classes = dict(zip(file.classes, tokens, strict=True))
        self.most_options = max(MAX_OPTIONS, len(classes))
        self._folded = {folded(name): token for name, token in classes.items()}
        for names in SYNONYMS:
            for name in names[1:]:
                if name in self._folded and len(classes) == 2:
                    self._folded.setdefault(names[0], self._folded[name])

    def terms(self, state: str, question: Question) -> Iterator[Term]:
        if not self._wording.asks(question.instructions):
            raise Refusal(
                f"the fitted head answers {self._wording.question!r}, not "
                f"{question.instructions[:200]!r}; ask that, or leave the instructions empty",
                "instructions",
            )
        ids = tuple(self._prompt.encode(state))
        for option, name in enumerate(question.names):
            token = self.classes.get(name, self._folded.get(folded(name)))
            if token is None:
                raise Refusal(
                    f"the fitted head does not know the option {name[:80]!r}; "
                    f"choose among its own: {', '.join(self.classes)}",
                    "options",
                )
            yield Term(option, 1.0, Continuation(ids, (token,), self._beside))
