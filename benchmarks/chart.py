"""Draw docs/speed.svg from the table that `python -m benchmarks` ended with."""

from collections import defaultdict
from pathlib import Path

from matplotlib import pyplot
from matplotlib.axes import Axes

ROOT = Path(__file__).parent.parent
DRAWN = [f"Matmul, {name}" for name in ("int4 g16", "int4 g128", "FP8", "int8")]
DRAWN += [f"{work}, int8 activations" for work in DRAWN[:2]]
Row = dict[str, str]


def ratio(row: Row) -> float:
    return float(row["Ratio"].rstrip("×"))


def draw_served(axes: Axes, rows: list[Row]) -> None:
    pairs = list(dict.fromkeys((row["Work"], row["Against"]) for row in rows))
    for number, load in enumerate(dict.fromkeys(row["Load"] for row in rows)):
        own = [row for row in rows if row["Load"] == load]
        places = [pairs.index((row["Work"], row["Against"])) + 0.28 * (number - 1) for row in own]
        bars = axes.barh(places, list(map(ratio, own)), 0.28, label=load)
        axes.bar_label(bars, fmt="%.2f×", padding=2, fontsize="small")
    axes.set_yticks(range(len(pairs)), [f"{work}\nagainst {rival}" for work, rival in pairs])
    axes.axvline(1, color="grey", linewidth=1, linestyle="--")
    axes.invert_yaxis()
    axes.set(xlabel="Tokens a second, over the rival's", title="Through a server", xmargin=0.1)


def draw_matmuls(axes: Axes, rows: list[Row]) -> None:
    lines = defaultdict(list)
    for row in rows:
        lines[row["Work"].removeprefix("Matmul, ")].append(row)
    colours: dict[str, str] = {}
    for name, own in lines.items():
        scheme, _, rounded = name.partition(", ")
        colour = colours.setdefault(scheme, f"C{len(colours) + 3}")
        tokens = [row["Load"].split()[0] for row in own]
        axes.plot(tokens, list(map(ratio, own)), "o:" if rounded else "o-", c=colour, label=name)
    axes.axhline(1, color="grey", linewidth=1, linestyle="--")
    axes.set(xlabel="Tokens", ylabel="Speed over the fastest dense", title="One matmul", ylim=0)


def main() -> None:
    report = (ROOT / "build" / "bench" / "results.md").read_text(encoding="utf-8").splitlines()
    table = [[cell.strip() for cell in line.split("|")[1:-1]] for line in report if "|" in line]
    rows = [dict(zip(table[0], cells, strict=True)) for cells in table[2:]]
    panels = {
        draw_served: [r for r in rows if r["Unit"] == "tokens/s"],
        draw_matmuls: [r for r in rows if r["Unit"] == "GFLOP/s" and r["Work"] in DRAWN],
    }
    if not (panels := {draw: own for draw, own in panels.items() if own}):
        print("The last run timed no matmul and no server, so the chart stays as it is.")
        return
    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "speed", "font.size": 9})
    figure = pyplot.figure(figsize=(5.5 * len(panels), 4.6), layout="constrained")
    for number, (draw, own) in enumerate(panels.items(), 1):
        draw(axes := figure.add_subplot(1, len(panels), number), own)
        axes.legend(frameon=False, fontsize="small")
        axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(report[0])
    figure.savefig(ROOT / "docs" / "speed.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
