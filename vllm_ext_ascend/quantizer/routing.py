"""Learn each expert's inputs from the calls of the module that holds a layer's experts."""

import functools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from vllm_ext_ascend.errors import InputError
from vllm_ext_ascend.quantizer.experts import DOWN, Matrix
from vllm_ext_ascend.quantizer.recipe import TURN_OFF


class Routed:
    """`ups` and `downs` are each expert's matrices, by its number. The gate comes first."""

    def __init__(self, module: Any, weights: Mapping[Matrix, torch.Tensor]) -> None:
        self._module, self.weights = module, weights
        self.ups: dict[int, list[Matrix]] = defaultdict(list)
        self.downs: dict[int, Matrix] = {}
        for matrix in sorted(weights, key=lambda matrix: matrix.module):
            _, number, projection = matrix.expert or ("", 0, "")
            if projection in DOWN:
                self.downs[number] = matrix
            else:
                self.ups[number].append(matrix)
        self._calls: list[Sequence[torch.Tensor]] = []

    def observe(self, arguments: Sequence[Any]) -> None:
        inputs, *routing = (a.flatten(0, -2) for a in arguments if isinstance(a, torch.Tensor))
        routing.sort(key=torch.is_floating_point)
        if [each.is_floating_point() for each in routing] == [False, True]:
            self._calls.append([inputs, *routing])
        elif not routing and not len(inputs) % len(self.downs):
            # Llama 4 gives each expert every token, times a share that is zero for most.
            inputs = inputs.unflatten(0, (len(self.downs), -1))
            chosen, tokens = torch.where(inputs.any(-1))
            chosen = chosen[:, None]
            self._calls.append(
                [inputs[chosen[:, 0], tokens], chosen, inputs.new_ones(chosen.shape)]
            )
        else:
            raise InputError(
                f"{type(self._module).__name__} does not show which expert gets a token; "
                f"add --keep experts, or {TURN_OFF}"
            )

    @functools.cached_property
    def _joined(self) -> list[torch.Tensor]:
        calls, self._calls = self._calls, []
        return list(map(torch.cat, zip(*calls, strict=True)))

    def reached(self) -> list[int]:
        chosen = self._joined[1].unique().tolist() if self._joined else ()
        return sorted(self.downs.keys() & set(chosen))

    def inputs(self, number: int, activated: bool) -> tuple[torch.Tensor, torch.Tensor]:
        """Return an expert's inputs, or its down projection's, and each token's share of it."""
        inputs, chosen, shares = self._joined
        tokens, slots = torch.where(chosen == number)
        x = inputs[tokens]
        if activated:
            x = self._activate([x @ self.weights[matrix].T for matrix in self.ups[number]])
        return x, shares[tokens, slots]

    def _activate(self, parts: list[torch.Tensor]) -> torch.Tensor:
        if len(parts) == 1:
            return self._module.act_fn(parts[0])
        if hasattr(self._module, "_apply_gate"):
            return self._module._apply_gate(torch.cat(parts, dim=-1))
        return self._module.act_fn(parts[0]) * parts[1]
