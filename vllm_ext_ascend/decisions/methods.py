"""The ways to ask a model. Each makes an option's score a weighted sum of log-probabilities."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol

from vllm_ext_ascend.decisions import prompt
from vllm_ext_ascend.decisions.questions import MAX_OPTIONS, Question, Refusal
from vllm_ext_ascend.decisions.reads import Continuation
from vllm_ext_ascend.files.tokens import spell_out
from vllm_ext_ascend.head.frame import FittedPrompt, control_tokens
from vllm_ext_ascend.head.labels import folded, starts_a_word, tokens_after

_NO_STATE = "N/A"
_SYNONYMS = (("yes", "true", "1"), ("no", "false", "0"))


class Term(NamedTuple):
    option: int
    weight: float
    continuation: Continuation
    prior: bool = False  # It does not depend on the state, so it is worth keeping.


class Method(Protocol):
    labels: Sequence[str]

    def terms(self, state: str, question: Question) -> Iterator[Term]: ...


class ByLabels:
    """List the options, and score their labels."""

    def __init__(
        self,
        tokenizer: Any,
        template: str | None,
        variables: dict[str, Any],
        labels: dict[str, int],
    ) -> None:
        self.labels: Sequence[str] = list(labels)[:MAX_OPTIONS]
        self._token_ids = list(labels.values())
        # A head's rows are given, so the prompt must end where its tokens can follow.
        spaced = all(starts_a_word(tokenizer, token) for token in self._token_ids[:2])
        reply = prompt.BEFORE_SPACED_LABEL if spaced else prompt.BEFORE_LABEL
        self._prompt = prompt.ChatPrompt(tokenizer, template, variables, reply)

    def terms(self, state: str, question: Question) -> Iterator[Term]:
        count = len(question.texts)
        if count > len(self.labels):
            raise Refusal(
                f"options must hold 2 to {len(self.labels)} entries, one for each label that this "
                f"model has, not {count}; for more, score by text on a full head, or fit a head",
                "options",
            )
        asked, orders = prompt.paragraphs(state, question.instructions), self._orders(question)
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


class ByText:
    """Score each option's own words: how much likelier the state makes them as the answer."""

    labels: Sequence[str] = ()

    def __init__(self, tokenizer: Any, template: str | None, variables: dict[str, Any]) -> None:
        self._tokenizer, self._controls = tokenizer, control_tokens(tokenizer)
        self._prompt = prompt.ChatPrompt(tokenizer, template, variables, prompt.BEFORE_TEXT)

    def terms(self, state: str, question: Question) -> Iterator[Term]:
        instructions = question.instructions
        if not state.strip():  # Then all the evidence is in the question.
            state, instructions = instructions, ""
        asked, blank = (
            tuple(self._prompt.encode(prompt.paragraphs(text, instructions)))
            for text in (state, _NO_STATE)
        )
        for option, text in enumerate(question.texts):
            ids = tokens_after(self._tokenizer, prompt.BEFORE_TEXT, f" {text.strip()}")
            tokens = tuple(spell_out(self._tokenizer, ids, self._controls))
            # The noise in a sum grows with the root of its length.
            weight = max(len(tokens), 1) ** -0.5
            yield Term(option, weight, Continuation(asked, tokens))
            yield Term(option, -weight, Continuation(blank, tokens), prior=True)


class ByFittedHead:
    """The head has a row for each class, and reads the state alone."""

    labels: Sequence[str] = ()

    def __init__(self, tokenizer: Any, template: str, classes: dict[str, int]) -> None:
        self._prompt, self._classes = FittedPrompt(tokenizer, template), classes
        self._folded = {folded(name): token for name, token in classes.items()}
        for names in _SYNONYMS:
            for name in names[1:]:
                if name in self._folded and len(classes) == 2:
                    self._folded.setdefault(names[0], self._folded[name])

    def terms(self, state: str, question: Question) -> Iterator[Term]:
        ids = tuple(self._prompt.encode(state))
        for option, name in enumerate(question.names):
            token = self._classes.get(name, self._folded.get(folded(name)))
            if token is None:
                raise Refusal(
                    f"the fitted head does not know the option {name[:80]!r}; "
                    f"choose among its own: {', '.join(self._classes)}",
                    "options",
                )
            yield Term(option, 1.0, Continuation(ids, (token,)))
