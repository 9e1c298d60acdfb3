"""A model behind a running server. This side needs neither vLLM nor the model's files."""

import json
import uuid
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPException
from pathlib import Path
from typing import Any
from urllib.error import HTTPError
from urllib.request import Request, urlopen

import torch

from vllm_ext_ascend.decisions.fitting import wire
from vllm_ext_ascend.decisions.fitting.examples import Example
from vllm_ext_ascend.decisions.fitting.model import AT_ONCE, FittingIsOff, Model, blaming
from vllm_ext_ascend.decisions.questions import Question, Refusal, yes_or_no
from vllm_ext_ascend.errors import InputError, first_line

_SECONDS = 3600  # A CPU can take minutes over one question with many options.
_FIXES = {
    401: "give its key with --api-key or VLLM_API_KEY",
    404: "give the root of a server that `vllm-ext-ascend serve` of this release started",
}


class RemoteModel(Model):
    def __init__(self, url: str, key: str | None, name: str | None) -> None:
        if not url.lower().startswith(("http://", "https://")):
            raise InputError(f"--url is {url!r}; give one such as http://localhost:8000")
        self._url, self._key = url.rstrip("/").removesuffix("/v1"), key
        cards = [c for c in self._call("/v1/models", seconds=60)["data"] if not c.get("parent")]
        names = [card["id"] for card in cards]
        known = {*names, *(card.get("root") for card in cards)}
        if name is not None and not {name, str(Path(name).resolve())} & known:
            raise InputError(
                f"the model at {self._url} is {names[0]}, not {name}; name that, or leave MODEL out"
            )
        self.name = name or names[0]

    def setup(self, request: wire.SetupRequest) -> wire.Setup:
        return wire.Setup(**self._call(wire.SETUP, request.model_dump()))

    def states(self, prompt: wire.Prompt, examples: Sequence[Example]) -> torch.Tensor:
        body = {"prompt": prompt.model_dump()}
        return _each(lambda text: self._call(wire.STATE, body | {"text": text})["values"], examples)

    def answers(self, question: Question, method: str, examples: Sequence[Example]) -> torch.Tensor:
        asked: dict[str, Any] = {"type": "noul", "instructions": question.instructions}
        if question != yes_or_no(question.instructions):
            asked |= {"type": "choice", "criteria": dict.fromkeys(question.names)}
        name = uuid.uuid4().hex  # That of no fitted head.

        def ask(text: str) -> list[float]:
            body = {"state": text, "questions": {name: asked}, "method": method}
            found = self._call("/v1/systemone", body)["answers"][name]
            if found["method"] != method:
                raise Refusal("the server's compact head answers every question", "method")
            if "noul" in found:
                return [found["noul"], 1 - found["noul"]]
            return [found["probabilities"][option] for option in question.names]

        return _each(ask, examples)

    def _call(self, path: str, body: Any = None, seconds: float = _SECONDS) -> Any:
        data = None if body is None else json.dumps(body, ensure_ascii=False).encode()
        request = Request(self._url + path, data, {"Content-Type": "application/json"})
        if self._key:
            request.add_unredirected_header("Authorization", f"Bearer {self._key}")
        try:
            with urlopen(request, timeout=seconds) as reply:
                return json.load(reply)
        except HTTPError as error:
            raise _explain(error) from None
        except (OSError, HTTPException, ValueError) as error:
            raise InputError(
                f"{request.full_url} gives no answer ({first_line(error)}); check --url"
            ) from None


def _each(ask: Callable[[str], list[float]], examples: Sequence[Example]) -> torch.Tensor:
    def one(example: Example) -> list[float]:
        with blaming(example):
            return ask(example.text)

    with ThreadPoolExecutor(AT_ONCE) as threads:
        return torch.tensor(list(threads.map(one, examples)))


def _explain(reply: HTTPError) -> InputError:
    cause = f"{reply.url} answers {reply.code}"
    if reply.code in _FIXES:
        return InputError(f"{cause}; {_FIXES[reply.code]}")
    try:
        error = json.load(reply)["error"]
        message, parameter = error["message"], error["param"]
    except (ValueError, KeyError, TypeError):
        return InputError(f"{cause} ({reply.reason}); see the server's log")
    if reply.code in (400, 413):
        return Refusal(message.rpartition(" (parameter=")[0] or message, parameter)
    return FittingIsOff(message) if reply.code == 403 else InputError(f"{cause}: {message}")
