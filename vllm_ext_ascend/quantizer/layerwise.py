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
    The original model's hidden states can be carried along, beside the changed one's.
    """

    def __init__(self, skeleton: Skeleton, windows: Sequence[list[int]]) -> None:
        self.skeleton, self.layers = skeleton, skeleton.layers
        self._batches = [batch.to(skeleton.device) for batch in batches(windows)]
        self._outputs: list[Any] = [None] * len(self._batches)
        self._originals = list(self._outputs)
        self._final: list[Output] = []
        self._repeated: Any = None
        self.in_original = False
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
                for batch, given in enumerate(self._outputs):
                    self._outputs[batch] = (
                        self._final[batch] if self._final else self._pass(batch, given)
                    )
            stop.remove()
            self.skeleton.drop_layer(number)
            layer.forward = self._repeat

    def run(self, final: bool = False) -> None:
        """Pass every window through the current layer, for the hooks on it.

        If the pass is `final`, the layer will compute the same afterwards, and is not run again.
        """
        for batch, given in enumerate(self._outputs):
            self._final += [self._pass(batch, given)] * final

    def run_beside_original(self) -> None:
        """Like `run`, but each batch passes first as the original model has it.

        Call it for every layer, before the layer is changed.
        """
        for batch, given in enumerate(self._outputs):
            self.in_original = True
            self._originals[batch] = self._pass(batch, self._originals[batch])
            self.in_original = False
            self._pass(batch, given)

    def _pass(self, batch: int, given: Output | None) -> Output:
        self._repeated = given
        with self.skeleton.running("run a layer at a time"):
            try:
                self.skeleton.backbone(input_ids=self._batches[batch], use_cache=False)
            except _LayerDoneError as done:
                return done.args[0]
            raise RuntimeError("it skips a layer")

    def _repeat(self, *_: Any, **keywords: Any) -> Any:
        returned, shared = self._repeated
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
