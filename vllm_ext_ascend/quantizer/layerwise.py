"""Run a Transformers model over some windows of tokens, with one decoder layer in memory."""

import itertools
from collections.abc import Iterator, MutableMapping, Sequence
from typing import Any, NamedTuple

import torch

from vllm_ext_ascend.quantizer.experts import Matrix
from vllm_ext_ascend.quantizer.skeleton import Held, Skeleton

_BATCH_TOKENS = 2048


class Output(NamedTuple):
    """What a layer returned, and what it left in its arguments for later layers, by keyword."""

    returned: Any
    shared: dict[str, dict[Any, Any]]


class _LayerDoneError(Exception):
    """Ends the model's forward pass, and carries the layer's `Output`."""


class Layerwise:
    """The model's own `forward` makes each layer's masks and positions.

    Finished layers only repeat the last one's output, and the pass ends after the current layer.
    """

    def __init__(self, skeleton: Skeleton, windows: Sequence[list[int]]) -> None:
        self.skeleton, self.layers = skeleton, skeleton.layers
        self._batches = [batch.to(skeleton.device) for batch in batches(windows)]
        self._outputs: list[Any] = [None] * len(self._batches)
        self._final: list[Output] = []
        self._current = 0
        skeleton.load_shared()

    def __iter__(self) -> Iterator[dict[Matrix, Held]]:
        """Load each layer, and yield its matrices, to be changed in place."""
        for number, layer in enumerate(self.layers):
            self.layer = layer
            matrices = self.skeleton.load_layer(number)
            stop = self.layer.register_forward_hook(_stop, with_kwargs=True)
            self._final = []
            yield matrices
            matrices.clear()
            if number + 1 < len(self.layers):
                for batch, output in enumerate(self._final or self._pass()):
                    self._outputs[batch] = output
            stop.remove()
            self.skeleton.drop_layer(number)
            self.layer.forward = self._repeat

    def run(self, final: bool = False) -> None:
        """Pass every window through the current layer, for the hooks on it.

        If the pass is `final`, the layer will compute the same afterwards, and is not run again.
        """
        for output in self._pass():
            self._final += [output] * final

    def _pass(self) -> Iterator[Output]:
        for number, batch in enumerate(self._batches):
            self._current = number
            with self.skeleton.running("run a layer at a time"):
                try:
                    self.skeleton.backbone(input_ids=batch, use_cache=False)
                except _LayerDoneError as done:
                    output = done.args[0]
                else:
                    raise RuntimeError("it skips a layer")
            yield output

    def _repeat(self, *_: Any, **keywords: Any) -> Any:
        returned, shared = self._outputs[self._current]
        for keyword, entries in shared.items():
            if isinstance(keywords.get(keyword), MutableMapping):
                keywords[keyword].update(entries)
        # A layer may change its input in place.
        return returned.clone() if isinstance(returned, torch.Tensor) else returned


def output_of(keywords: dict[str, Any], returned: Any) -> Output:
    """Some families pass keys and values on to later layers in a dictionary."""
    shared = {key: dict(v) for key, v in keywords.items() if isinstance(v, MutableMapping)}
    return Output(returned, shared)


def _stop(layer: Any, arguments: object, keywords: dict[str, Any], returned: object) -> None:
    raise _LayerDoneError(output_of(keywords, returned))


def batches(windows: Sequence[list[int]]) -> Iterator[torch.Tensor]:
    for length, alike in itertools.groupby(sorted(windows, key=len, reverse=True), len):
        yield from torch.tensor(list(alike)).split(max(_BATCH_TOKENS // length, 1))
