"""Round one decoder layer for the inputs that it gets from the rounded layers before it."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from vllm_ext_ascend.errors import InputError
from vllm_ext_ascend.quantizer.experts import Matrix
from vllm_ext_ascend.quantizer.gptq import Moments, round_calibrated
from vllm_ext_ascend.quantizer.layerwise import Layerwise
from vllm_ext_ascend.quantizer.plan import Target
from vllm_ext_ascend.quantizer.routing import Routed
from vllm_ext_ascend.quantizer.skeleton import Held
from vllm_ext_ascend.weights.weight import QuantizedWeight

# The Hessian entries of the experts that are rounded together, in one loop over their columns.
_CPU_BATCH, _DEVICE_BATCH = 2**23, 2**27

Rounded = Iterator[tuple[Matrix, QuantizedWeight]]


class LayerRounding:
    def __init__(self, matrices: Mapping[Matrix, Held], targets: Mapping[Matrix, Target]) -> None:
        self._targets = targets
        self._weights = {m: held.weight for m, held in matrices.items() if m in targets}
        self._held: dict[Any, list[Matrix]] = defaultdict(list)
        for matrix in self._weights:
            self._held[matrices[matrix].module].append(matrix)
        self._moments: dict[Matrix, Moments] = {}
        self._last: tuple[torch.Tensor, Moments] | None = None
        self._originals: dict[Matrix, torch.Tensor] = {}
        self._routed = {
            module: Routed(module, {matrix: self._weights[matrix] for matrix in held})
            for module, held in self._held.items()
            if not isinstance(module, torch.nn.Linear)
        }

    def round(self, model: Layerwise) -> Rounded:
        self._model = model
        hooks = [
            module.register_forward_pre_hook(self._observe, with_kwargs=True)
            for module in self._held
        ]
        # In a mixture of experts the two models would route their tokens differently.
        routes = any(matrix.expert for matrix in model.skeleton.source.matrices)
        (model.run if routes else model.run_beside_original)()
        for hook in hooks:
            hook.remove()
        sharing: dict[tuple[Moments, Target], list[Matrix]] = defaultdict(list)
        for matrix, moments in self._moments.items():
            sharing[moments, self._targets[matrix]].append(matrix)
        for (moments, _), matrices in sharing.items():
            yield from self._round([matrices], [moments])
        for experts in self._routed.values():
            yield from self._round_experts(experts)

    def _observe(self, module: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        given = [*arguments, *keywords.values()]
        if module in self._routed:
            self._routed[module].observe(given)
            return
        (matrix,), inputs = self._held[module], given[0]
        if self._model.in_original:
            self._originals[matrix] = inputs
        elif self._last and self._last[0] is inputs:  # As for query, key and value.
            self._moments[matrix] = self._last[1]
        elif inputs.numel():
            moments = self._moments.get(matrix) or Moments(matrix.columns, inputs.device)
            self._moments[matrix] = moments.add(inputs, self._originals.pop(matrix, None))
            self._last = inputs, moments

    def _round_experts(self, experts: Routed) -> Rounded:
        """Each token counts by its share of the router's weight, as its error will."""

        def moments(number: int, activated: bool) -> Moments:
            x, shares = experts.inputs(number, activated)
            return Moments(x.shape[1], x.device).add(x.float() * shares[:, None])

        reached, weights = experts.reached(), experts.weights
        widest = max(matrix.columns for matrix in weights)
        room = _CPU_BATCH if next(iter(weights.values())).is_cpu else _DEVICE_BATCH
        step = max(room // widest**2, 1)
        for start in range(0, len(reached), step):
            batch = reached[start : start + step]
            ups, downs = [experts.ups[n] for n in batch], [[experts.downs[n]] for n in batch]
            yield from self._round(ups, [moments(n, False) for n in batch])
            yield from self._round(downs, [moments(n, True) for n in batch])

    def _round(self, batch: Sequence[Sequence[Matrix]], moments: Sequence[Moments]) -> Rounded:
        if not all(each.hessian.diagonal().isfinite().all() for each in moments):
            raise InputError(
                f"the inputs of {batch[0][0].module} overflow; calibrate with --device cpu, "
                "or from a BF16 original"
            )
        weights = [[self._weights[matrix] for matrix in entry] for entry in batch]
        results = round_calibrated(weights, moments, self._targets[batch[0][0]])
        for entry, rounded in zip(batch, results, strict=True):
            for matrix, weight in zip(entry, rounded, strict=True):
                self._weights[matrix].copy_(weight.dequantize())
                yield matrix, weight
