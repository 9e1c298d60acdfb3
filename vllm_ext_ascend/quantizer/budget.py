"""Choose each layer's scheme, for the least loss within a size."""

import math
from collections.abc import Mapping, Sequence

import torch

from vllm_ext_ascend.errors import InputError
from vllm_ext_ascend.quantizer.experts import Matrix
from vllm_ext_ascend.quantizer.plan import Plan, Target, Unit, choices
from vllm_ext_ascend.quantizer.recipe import Recipe
from vllm_ext_ascend.quantizer.sensitivity import Costs
from vllm_ext_ascend.quantizer.sizes import file_bytes, matrix_bytes, readable
from vllm_ext_ascend.quantizer.source import Source

_STEPS = 2**16  # Into which the bytes above the least size are divided.
_FILLED = 0.95


class Budget:
    """Its constructor refuses a size that no plan has."""

    def __init__(self, source: Source, recipe: Recipe, size: int) -> None:
        self._source, self._size = source, size
        self._choices = choices(source, recipe)
        self._least = file_bytes(source, self._plan([0] * len(self._choices)))
        if self._least > size:
            smaller = "" if recipe.scheme != "w8a16" or recipe.chip else ", or drop --scheme"
            raise InputError(
                f"--max-size is {readable(size)}, but the least size is {readable(self._least)} "
                f"with these options; give at least that{smaller}"
            )
        if (dense := file_bytes(source, {})) <= size:
            raise InputError(
                f"the model takes {readable(dense)} in 16 bits, which is within --max-size; serve "
                "it as it is, or give a smaller size"
            )

    @property
    def options(self) -> Mapping[Matrix, Sequence[Target]]:
        return {
            matrix: [plan[matrix] for plan in plans if plan]
            for unit, plans in self._choices.items()
            for matrix in unit
        }

    def spend(self, costs: Costs) -> Plan:
        """Solve the knapsack problem. Layers that were not measured get what is left over."""
        step = max((self._size - self._least) / _STEPS, 1)
        # For each total of extra steps, the least loss, and each unit's choice that leads there.
        losses = torch.full((int((self._size - self._least) / step) + 1,), math.inf).double()
        losses[0] = 0
        history = []
        for unit, plans in self._choices.items():
            sizes = [self._bytes(unit, plan) for plan in plans]
            extras = [math.ceil((size - sizes[0]) / step) for size in sizes]
            table = losses.new_full((len(plans), len(losses)), math.inf)
            for row, plan, extra in zip(table, plans, extras, strict=True):
                if 0 <= extra < len(losses):
                    loss = sum(costs.get(pair, 0.0) for pair in plan.items())
                    row[extra:] = losses[: len(losses) - extra] + loss
            losses, picks = table.min(0)
            history.append((extras, picks.byte()))
        filled = max(math.ceil((_FILLED * self._size - self._least) / step), 0)
        first = filled if losses[filled:].isfinite().any() else 0
        total, chosen = first + int(losses[first:].argmin()), []
        for extras, picks in reversed(history):
            chosen.append(int(picks[total]))
            total -= extras[chosen[-1]]
        return self._plan(chosen[::-1])

    def _plan(self, picks: Sequence[int]) -> Plan:
        plans = (plans[pick] for plans, pick in zip(self._choices.values(), picks, strict=True))
        return {matrix: target for plan in plans for matrix, target in plan.items()}

    def _bytes(self, unit: Unit, plan: Plan) -> int:
        return sum(matrix_bytes(self._source, matrix, plan.get(matrix)) for matrix in unit)
