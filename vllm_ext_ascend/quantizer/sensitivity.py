"""Measure how much KL divergence each matrix would add in each scheme, a layer at a time.

With labels drawn from the model's own predictions, the squares of the loss's gradient estimate the
Fisher information. Independent rounding errors then cost half the sum of each weight's information
times the variance of its error.
"""

import functools
import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.nn import functional
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint
from tqdm import tqdm

from vllm_ext_ascend.quantizer.experts import Matrix
from vllm_ext_ascend.quantizer.layerwise import batches
from vllm_ext_ascend.quantizer.plan import Target
from vllm_ext_ascend.quantizer.skeleton import Held, Skeleton
from vllm_ext_ascend.weights.scheme import Scheme

_WINDOWS, _LENGTH = 16, 128
# GPTQ removes about this share of the loss of plain rounding. It does not run on a table.
_CALIBRATION_GAIN = 0.6
# Steps of rotated rows, which are nearly normal, in standard deviations. That of int8 allows for
# the rounding of the inputs too.
_ROTATED_STEPS = {4: 0.36, 8: 0.04}
Costs = dict[tuple[Matrix, Target], float]


def measure(
    skeleton: Skeleton,
    windows: Sequence[list[int]],
    options: Mapping[Matrix, Sequence[Target]],
    scratch: Path,
) -> Costs:
    """Return nats a token. A matrix that the text does not reach has no entry."""
    # The stride is odd, since the kinds of window repeat every 4 or 16.
    chosen = windows[:: max(len(windows) // _WINDOWS - 1, 0) | 1][:_WINDOWS]
    ids = next(batches([window[:_LENGTH] for window in chosen])).to(skeleton.device)
    title = f"Measuring sensitivity on {skeleton.device}"
    with tqdm(desc=title, total=2 * len(skeleton.layers), unit=" passes") as progress:
        run = _Backward(skeleton, options, scratch, progress)
        with skeleton.running("measure its layers", "drop --max-size"), torch.enable_grad():
            run.through(ids)
    return {key: float(cost) / ids.numel() for key, cost in run.costs.items()}


class _Backward:
    """A layer is loaded for the forward pass and again for the backward one.

    Between the two, its input waits in `scratch`.
    """

    def __init__(
        self,
        skeleton: Skeleton,
        options: Mapping[Matrix, Sequence[Target]],
        scratch: Path,
        progress: Any,
    ) -> None:
        self._skeleton, self._options, self._progress = skeleton, options, progress
        self._paths = (scratch / f"input-{number}.pt" for number in itertools.count())
        self.costs: dict[tuple[Matrix, Target], torch.Tensor] = {}

    def through(self, ids: torch.Tensor) -> None:
        skeleton = self._skeleton
        self._watch(skeleton.load_shared(head=True))
        for number, layer in enumerate(skeleton.layers):
            layer.forward = functools.partial(self._checkpointed, number, layer.forward)
        logits = skeleton.model(input_ids=ids, use_cache=False).logits.flatten(0, 1)
        lots = torch.rand(len(logits), 1, generator=torch.Generator().manual_seed(0))
        sums = logits.detach().float().softmax(-1).cumsum_(-1)
        labels = (sums < lots.to(sums.device) * sums[:, -1:]).sum(-1)
        del sums
        functional.cross_entropy(logits.float(), labels, reduction="sum").backward()

    def _checkpointed(self, number: int, forward: Any, *arguments: Any, **keywords: Any) -> Any:
        hidden, *others = arguments or [keywords.pop("hidden_states")]
        others, plain = tree_map_only(torch.Tensor, torch.detach, (others, keywords))
        # A dictionary in which layers share their keys and values must stay the same one.
        keywords = {k: v if isinstance(v, Mapping) else plain[k] for k, v in keywords.items()}

        def run(hidden: torch.Tensor) -> Any:
            matrices = self._skeleton.load_layer(number)
            if torch.is_grad_enabled():
                self._watch(matrices)
            output = forward(hidden.clone(), *others, **keywords)
            self._skeleton.drop_layer(number)
            self._progress.update()
            return output

        with torch.autograd.graph.saved_tensors_hooks(self._store, _restore):
            return checkpoint(
                run, hidden.requires_grad_(), use_reentrant=True, preserve_rng_state=False
            )

    def _store(self, tensor: torch.Tensor) -> Path:
        torch.save(tensor.detach(), path := next(self._paths))
        return path

    def _watch(self, matrices: Mapping[Matrix, Held]) -> None:
        # The hooks hold no parameter, or each layer would stay until the garbage is collected.
        parts: dict[torch.Tensor, dict[Matrix, Held]] = {}
        for matrix in filter(self._options.__contains__, matrices):
            held = matrices[matrix]
            parts.setdefault(held.parameter, {})[matrix] = held._replace(parameter=torch.empty(0))
        for parameter, its_parts in parts.items():
            hook = functools.partial(self._judge, its_parts)
            parameter.requires_grad_().register_post_accumulate_grad_hook(hook)

    @torch.no_grad()
    def _judge(self, parts: Mapping[Matrix, Held], parameter: torch.Tensor) -> None:
        gradient, parameter.grad = parameter.grad, None
        if gradient is None:
            return
        for matrix, held in parts.items():
            weight = held.part_of(parameter).float()
            information = held.part_of(gradient).float().square()
            left = 1 if matrix.is_table else 1 - _CALIBRATION_GAIN
            for target in self._options[matrix]:
                self.costs[matrix, target] = left * _cost(weight, information, target.scheme)


def _restore(path: Path) -> torch.Tensor:
    tensor = torch.load(path)
    path.unlink()
    return tensor


def _cost(weight: torch.Tensor, information: torch.Tensor, scheme: Scheme) -> torch.Tensor:
    shape = -1, scheme.rotation or scheme.group or weight.shape[1]
    if scheme.rotation:
        steps = weight.square().mean(1, keepdim=True).sqrt() * _ROTATED_STEPS[scheme.bits]
    else:
        steps = weight.unflatten(1, shape).abs().amax(-1) / (2 ** (scheme.bits - 1) - 0.5)
    return (information.unflatten(1, shape).sum(-1) * steps.square()).sum() / 24
