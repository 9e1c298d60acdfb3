"""A model that reads labelled examples, wherever it runs."""

import contextlib
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence

import torch
from tqdm import tqdm

from vllm_ext_ascend.decisions.fitting.examples import Example
from vllm_ext_ascend.decisions.fitting.wire import Prompt, Setup, SetupRequest
from vllm_ext_ascend.decisions.questions import Question, Refusal
from vllm_ext_ascend.errors import InputError

AT_ONCE = 16


class FittingIsOff(InputError):
    """The server's operator has not allowed it."""


class Model(ABC):
    name: str

    @abstractmethod
    def setup(self, request: SetupRequest) -> Setup: ...

    @abstractmethod
    def states(self, prompt: Prompt, examples: Sequence[Example]) -> torch.Tensor:
        """Return the last hidden state of each example."""

    @abstractmethod
    def answers(self, question: Question, method: str, examples: Sequence[Example]) -> torch.Tensor:
        """Return the probability of each option, for each example."""


def in_batches(
    title: str, ask: Callable[[Sequence[Example]], torch.Tensor], examples: Sequence[Example]
) -> tuple[torch.Tensor, float]:
    """Return a row for each example, and how many came a second.

    The longest goes first and alone. It is the likeliest to be refused, and it pays for what a
    server does once, such as the priors.
    """
    order = sorted(range(len(examples)), key=lambda place: -len(examples[place].text.encode()))
    rows = [ask([examples[order[0]]])]
    start = time.perf_counter()
    with tqdm(total=len(order), initial=1, desc=title, unit="example", disable=None) as bar:
        for first in range(1, len(order), AT_ONCE):
            rows.append(ask([examples[place] for place in order[first : first + AT_ONCE]]))
            bar.update(len(rows[-1]))
    speed = (len(order) - 1) / (time.perf_counter() - start)
    return torch.cat(rows)[torch.tensor(order).argsort()], speed


@contextlib.contextmanager
def blaming(example: Example) -> Iterator[None]:
    """Say where the example is, unless it is the method that cannot take the task."""
    try:
        yield
    except Refusal as error:
        if error.parameter in ("method", "options"):
            raise
        raise Refusal(f"{example.place}: {error}") from None
