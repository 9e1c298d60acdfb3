"""A measured ratio with its target, and the table that lists them."""

from collections.abc import Iterable
from typing import NamedTuple

HEADER = ("Work", "Load", "Against", "Unit", "Ours", "Theirs", "Ratio", "Target")


class Result(NamedTuple):
    """`target` is the least ratio of `ours` to `theirs`, and `most` the greatest.

    `limit` is the most that `ours` may add to `theirs`.
    """

    work: str
    load: str
    against: str
    unit: str
    ours: float
    theirs: float
    target: float | None = None
    limit: float | None = None
    most: float | None = None

    def cells(self) -> list[str]:
        head = (
            self.work,
            self.load,
            self.against,
            self.unit,
            *map(_figure, (self.ours, self.theirs)),
        )
        ratio, added = self.ours / self.theirs, self.ours - self.theirs
        if self.limit is not None:
            shown, goal, met = f"{added:+.4f}", f"at most {self.limit:g}", added <= self.limit
        elif self.most is not None:
            shown, goal, met = f"{ratio:.2f}×", f"at most {self.most:g}×", ratio <= self.most
        elif self.target is not None:
            shown, goal, met = f"{ratio:.2f}×", f"{self.target:g}×", ratio >= self.target
        else:
            return [*head, f"{ratio:.2f}×", "none"]
        verdict = f"{goal}, {'met' if met else 'MISSED'}"
        return [*head, shown, verdict]


def table(results: Iterable[Result]) -> str:
    rows = [HEADER, ["---"] * len(HEADER), *(result.cells() for result in results)]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _figure(value: float) -> str:
    return f"{value:.3g}" if value < 100 else f"{value:,.0f}"
